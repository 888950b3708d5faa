"""Pinning a version, and opening a pinned one."""

from datetime import UTC, datetime
from typing import cast

import lance

from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.table.store import Store


def pin_version(
    store: Store, *, version: int | None = None, tag: str | None = None, asof: datetime | None = None
) -> Pin:
    """Pins the latest version, unless an argument chooses another. It writes nothing."""
    with store.access("pin"):
        if tag is not None:
            version = _tagged_version(store.head(), tag)
        elif asof is not None:
            version = _version_at(store.head(), asof)
        dataset = store.head() if version is None else open_pinned(Pin(store.uri, version), store)
        return pin_of(dataset, store, chosen=version is not None)


def pin_of(dataset: lance.LanceDataset, store: Store, *, chosen: bool = False) -> Pin:
    with store.access("pin"):
        return Pin(store.uri, dataset.version, store.table.conn_id, commit_id(dataset), chosen=chosen)


def open_pinned(pin: Pin, store: Store) -> lance.LanceDataset:
    """Returns exactly the data that was pinned, or raises."""
    dataset = store.open(pin.version)
    if dataset is None:
        latest = store.head().version
        if pin.version < latest:
            raise JobError(
                f"Version {pin.version} of {pin.uri} was cleaned away (the latest is {latest}). "
                "Pin anew by clearing the snapshot task; its `hold` protects a version from cleanup."
            )
        why = ", so the table was dropped and recreated since the pin" if pin.commit_id else ""
        raise JobError(f"{pin.uri} has no version {pin.version}: the latest is {latest}{why}.")
    if pin.commit_id and pin_of(dataset, store).commit_id != pin.commit_id:
        raise JobError(
            f"The table at {pin.uri} was dropped and recreated since the pin: its version {pin.version} "
            "holds other data. Pin anew by clearing the snapshot task."
        )
    return dataset


def is_same_table(pin: Pin, store: Store) -> bool | None:
    """Whether a pin was made of the table that is there now. None if its version was cleaned away."""
    dataset = store.open(pin.version)
    if dataset is None:
        return None if pin.version < store.head().version else False
    return pin.commit_id in (None, pin_of(dataset, store).commit_id)


def is_one_table(one: Store, other: Store) -> bool:
    """Whether two stores reach one table. Two host names may lead to one server, so the commits decide then."""
    if one.is_same_as(other):
        return True
    head = one.open() if one.folder == other.folder else None
    return head is not None and is_same_table(pin_of(head, one), other) is True


def commit_id(dataset: lance.LanceDataset) -> str | None:
    transaction = dataset.read_transaction(dataset.version)
    return transaction.uuid if transaction else None


def version_times(dataset: lance.LanceDataset) -> dict[int, datetime]:
    # Lance gives each time in the machine's zone, without saying so.
    return {v["version"]: cast(datetime, v["timestamp"]).astimezone(UTC) for v in dataset.versions()}


def _tagged_version(dataset: lance.LanceDataset, tag: str) -> int:
    tags = dataset.tags.list()
    if tag not in tags:
        raise JobError(f"{dataset.uri} has no tag {tag!r}. {choices(tag, tags)}")
    if tags[tag].get("branch"):
        raise JobError(f"Tag {tag!r} of {dataset.uri} is on a branch. Only the main line can be pinned.")
    return tags[tag]["version"]


def _version_at(dataset: lance.LanceDataset, asof: datetime) -> int:
    times = version_times(dataset)
    version = max((number for number, time in times.items() if time <= asof), default=None)
    if version is None:
        raise JobError(
            f"{dataset.uri} has no version as of {asof.isoformat()}: "
            f"its oldest is from {min(times.values()).isoformat()}."
        )
    if version < max(times) and version + 1 not in times:
        raise JobError(
            f"The version of {dataset.uri} as of {asof.isoformat()} may have been cleaned away: "
            f"those after version {version} are gone. Pin a version or a tag instead."
        )
    return version
