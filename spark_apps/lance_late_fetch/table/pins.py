"""Opening tables, and pinning their versions."""

import contextlib
import logging
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import cast

import lance

from lance_late_fetch.errors import STORE_ERRORS, JobError, TransientError, brief, choices
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.table import Location, redact, secrets_in

log = logging.getLogger(__name__)

_HOLD_PREFIX = "airflow-lance-hold-"


def open_if_exists(location: Location, version: int | None = None) -> lance.LanceDataset | None:
    try:
        return lance.dataset(location.uri, version=version, storage_options=location.storage_options)
    except STORE_ERRORS as error:
        if "was not found" in str(error):
            return None
        raise store_error(f"Cannot open {location.uri}", error, location) from None


def open_latest(location: Location) -> lance.LanceDataset:
    dataset = open_if_exists(location)
    if dataset is None:
        raise JobError(f"There is no Lance table at {location.uri}. Check the URI and the connection.")
    return dataset


def open_pinned(pin: Pin, location: Location) -> lance.LanceDataset:
    """The very data that was pinned, or an error."""
    dataset = open_if_exists(location, pin.version)
    if dataset is None:
        latest = open_latest(location).version
        if pin.version < latest:
            raise JobError(
                f"Version {pin.version} of {pin.uri} was cleaned away (the latest is {latest}). "
                "Pin anew by clearing the snapshot task; its `hold` protects a version from cleanup."
            )
        why = ", so the table was dropped and recreated since the pin" if pin.commit_id else ""
        raise JobError(f"{pin.uri} has no version {pin.version}: the latest is {latest}{why}.")
    if pin.commit_id and commit_id(dataset) != pin.commit_id:
        raise JobError(
            f"The table at {pin.uri} was dropped and recreated since the pin: its version {pin.version} "
            "holds other data. Pin anew by clearing the snapshot task."
        )
    return dataset


def is_same_table(pin: Pin, location: Location) -> bool | None:
    """Whether a pin was made of the table that is there now. None if its version was cleaned away."""
    dataset = open_if_exists(location, pin.version)
    if dataset is None:
        return None if pin.version < open_latest(location).version else False
    return pin.commit_id in (None, commit_id(dataset))


def pin_version(
    location: Location,
    *,
    conn_id: str | None = None,
    version: int | None = None,
    tag: str | None = None,
    asof: datetime | None = None,
) -> Pin:
    """Pins the latest version unless one is chosen. Writes nothing."""
    if tag is not None:
        version = _tagged_version(open_latest(location), tag)
    elif asof is not None:
        version = _version_at(open_latest(location), asof)
    dataset = open_latest(location) if version is None else open_pinned(Pin(location.uri, version), location)
    return pin_of(dataset, location, conn_id)


def pin_of(dataset: lance.LanceDataset, location: Location, conn_id: str | None = None) -> Pin:
    return Pin(location.uri, dataset.version, conn_id, commit_id(dataset))


def commit_id(dataset: lance.LanceDataset) -> str | None:
    transaction = dataset.read_transaction(dataset.version)
    return transaction.uuid if transaction else None


def hold_version(pin: Pin, location: Location, duration: timedelta) -> datetime:
    """Protects a version with a branch. A tag would do that too, but makes the owner's cleanup raise."""
    until = datetime.now(UTC) + duration
    dataset = open_pinned(pin, location)
    try:
        dataset.create_branch(f"{_HOLD_PREFIX}{until.timestamp():.0f}-{uuid.uuid4().hex[:8]}", pin.version)
    except STORE_ERRORS as error:
        raise store_error(f"Cannot hold {pin.uri}, which needs write access", error, location) from None
    drop_expired_holds(dataset)
    return until


def drop_expired_holds(dataset: lance.LanceDataset) -> int:
    dropped = 0
    for name in dataset.branches.list():
        until = name.removeprefix(_HOLD_PREFIX).partition("-")[0]
        if name.startswith(_HOLD_PREFIX) and int(until) < datetime.now(UTC).timestamp():
            try:
                dataset.branches.delete(name)
                dropped += 1
            except STORE_ERRORS as error:  # as a rule, another task dropped it first
                log.info("Left the expired hold %s: %s", name, brief(error))
    return dropped


def protected_versions(dataset: lance.LanceDataset) -> set[int]:
    tagged = {tag["version"] for tag in dataset.tags.list().values()}
    return tagged | {branch["parent_version"] for branch in dataset.branches.list().values()}


def version_times(dataset: lance.LanceDataset) -> dict[int, datetime]:
    # Lance gives each time in the machine's zone, without saying so.
    return {v["version"]: cast(datetime, v["timestamp"]).astimezone(UTC) for v in dataset.versions()}


@contextlib.contextmanager
def dropped_afterwards(location: Location) -> Iterator[Location]:
    try:
        yield location
    finally:
        with contextlib.suppress(*STORE_ERRORS):  # a leftover is harmless
            lance.LanceDataset.drop(location.uri, location.storage_options)


def store_error(doing: str, error: BaseException, *locations: Location) -> TransientError:
    secrets = [secret for location in locations for secret in secrets_in(location.options)]
    return TransientError(f"{doing}: {redact(brief(error), secrets)}")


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
