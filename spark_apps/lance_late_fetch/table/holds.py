"""A hold protects a version from cleanup for some time."""

import logging
import uuid
from datetime import UTC, datetime, timedelta

import lance

from lance_late_fetch.errors import LateFetchError
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.table.pins import open_pinned
from lance_late_fetch.table.store import Store

log = logging.getLogger(__name__)

_PREFIX = "airflow-lance-hold-"


def hold_version(pin: Pin, store: Store, duration: timedelta) -> datetime:
    """Protects a version with a branch, and returns until when. A tag would make the owner's cleanup raise."""
    until = datetime.now(UTC) + duration
    dataset = open_pinned(pin, store)
    with store.access("hold a version, which needs write access, of"):
        dataset.create_branch(f"{_PREFIX}{until.timestamp():.0f}-{uuid.uuid4().hex[:8]}", pin.version)
        drop_expired_holds(dataset, store)
    return until


def drop_expired_holds(dataset: lance.LanceDataset, store: Store) -> int:
    dropped = 0
    for name in dataset.branches.list():
        until = name.removeprefix(_PREFIX).partition("-")[0]
        if name.startswith(_PREFIX) and int(until) < datetime.now(UTC).timestamp():
            try:
                with store.access("drop a hold of"):
                    dataset.branches.delete(name)
                dropped += 1
            except LateFetchError as error:  # as a rule, another task dropped it first
                log.info("Left the expired hold %s. %s", name, error)
    return dropped


def protected_versions(dataset: lance.LanceDataset) -> set[int]:
    """Returns the versions that a tag or a branch keeps from cleanup."""
    return set(protectors(dataset).values())


def protectors(dataset: lance.LanceDataset) -> dict[str, int]:
    """Returns each tag, hold and branch, named for people to read, with the version that it keeps."""
    return {f"The tag {name}": tag["version"] for name, tag in dataset.tags.list().items()} | {
        f"The {'hold' if name.startswith(_PREFIX) else 'branch'} {name}": branch["parent_version"]
        for name, branch in dataset.branches.list().items()
    }
