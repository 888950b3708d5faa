"""Looking after a table: compaction, indexes, old versions, and what failed tries have left."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any, TypeVar

import pyarrow.compute as pc

from lance_late_fetch.commit.atomicity import require_atomic_commits
from lance_late_fetch.commit.receipt_log import FOLDER, Ledger, Outcome
from lance_late_fetch.errors import STORE_ERRORS, JobError, brief
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.spec.table import Location
from lance_late_fetch.table import history
from lance_late_fetch.table import pins as tables
from lance_late_fetch.table.cleaned_history import note_before_erasing
from lance_late_fetch.table.contention import is_conflict, rounds
from lance_late_fetch.table.parallel import read_each

log = logging.getLogger(__name__)

T = TypeVar("T")

#: Lance takes a file that no version refers to for abandoned at this age, and so do we.
_ABANDONED_AFTER = timedelta(days=7)
_TEMPORARY = ("failures/", "inputs/", "measurements/", "probe-", "progress/", "scratch/")
#: Lance would take a thread, and some 600 MB with heavy rows, for each core of the Airflow worker.
_THREADS = 2
_BATCH_BYTES = 16 << 20
_LARGEST_BATCH_ROWS = 8192
#: Lance's own would rewrite a table of heavy rows whole, on one machine, to reach a million rows a fragment.
_COMPACTION = {"max_bytes_per_file": 1 << 30, "min_bytes_per_file": 256 << 20}


@dataclass(frozen=True)
class Maintained:
    uri: str
    version: int
    fragments_removed: int
    fragments_added: int
    indexes: list[str]
    holds_dropped: int
    versions_removed: int
    #: Of old versions, and of failed tries.
    bytes_removed: int
    leftovers_removed: int


def maintain(
    location: Location,
    *,
    compaction: Mapping[str, Any] | None,
    update_indexes: bool,
    keep_versions_for: timedelta | None,
) -> Maintained:
    """None skips the compaction, or keeps every version."""
    tables.open_latest(location)
    require_atomic_commits(location)
    try:
        undecided_since = _settle_receipts(location)  # first, since the rest erases the traces of commits
        holds = tables.drop_expired_holds(tables.open_latest(location))
        removed, added = (
            (0, 0) if compaction is None else _retried(location, lambda: _compact(location, compaction))
        )
        indexes = _retried(location, lambda: _update_indexes(location)) if update_indexes else []
        versions, size = _clean(location, keep_versions_for, undecided_since)
        leftovers = _remove_leftovers(location)
    except STORE_ERRORS as error:
        raise tables.store_error(f"Cannot maintain {location.uri}", error, location) from None
    head = tables.open_latest(location)
    return Maintained(location.uri, head.version, removed, added, indexes, holds, versions, size, leftovers)


def _retried(location: Location, change: Callable[[], T]) -> T:
    for _ in rounds(f"maintain {location.uri}"):
        try:
            return change()
        except STORE_ERRORS as error:
            if not is_conflict(error):
                raise
            log.info("Another writer got in first, so the step is repeated.")
    raise AssertionError("rounds() ends by raising")


def _settle_receipts(location: Location) -> float:
    """Completes the receipts of tries that died at their commit, and removes those that never made it.

    Returns the first version that may yet be the commit of an open receipt.
    """
    ledger = Ledger(location)
    open_entries = [entry for entry in ledger.entries() if entry.receipt.target_version is None]
    head = tables.open_latest(location)
    undecided_since = math.inf
    for entry in open_entries:
        outcome, receipt = entry.settle(head)
        if outcome is Outcome.COMMITTED:
            ledger.store(replace(entry, receipt=receipt))
        elif outcome is Outcome.NOT_COMMITTED and _is_abandoned(datetime.fromisoformat(receipt.started_at)):
            ledger.withdraw(entry)
        elif outcome is Outcome.NOT_COMMITTED:
            undecided_since = min(undecided_since, entry.after_version + 1)
    return undecided_since


def _compact(location: Location, given: Mapping[str, Any]) -> tuple[int, int]:
    dataset = tables.open_latest(location)
    table = Table(tables.pin_of(dataset, location), location)
    row_bytes = sum(column.width for column in Source("table", table).columns.values())
    configured = {key.removeprefix("lance.compaction.") for key in dataset.config()} | given.keys()
    sizes = _COMPACTION if configured.isdisjoint(_COMPACTION) else {}
    batch_rows = max(1, min(_LARGEST_BATCH_ROWS, int(_BATCH_BYTES / max(row_bytes, 1))))
    options = {
        "num_threads": _THREADS,
        **sizes,
        **({} if "batch_size" in configured else {"batch_size": batch_rows}),
        **given,
    }
    try:
        metrics = dataset.optimize.compact_files(**options)
    except (*STORE_ERRORS, TypeError, OverflowError) as error:
        # Once a table's owner has deferred a remap of its indexes, Lance compacts only that way.
        if "pending remaps" in str(error) and "defer_index_remap" not in given:
            return _compact(location, {**given, "defer_index_remap": True})
        if not given or (isinstance(error, STORE_ERRORS) and "Invalid" not in str(error)):
            raise
        raise JobError(f"Lance does not take the compaction options {dict(given)}: {brief(error)}") from None
    return metrics.fragments_removed, metrics.fragments_added


def _update_indexes(location: Location) -> list[str]:
    dataset = tables.open_latest(location)
    dataset.optimize.optimize_indices()
    return sorted(index.name for index in dataset.describe_indices())


def _clean(location: Location, keep_for: timedelta | None, keep_since: float) -> tuple[int, int]:
    """A version's age counts from when the next one came. Until then, any job may have pinned it."""
    head = tables.open_latest(location)
    old = []
    if keep_for is not None:
        times, horizon = tables.version_times(head), datetime.now(UTC) - keep_for
        replaced = [(version, times[after]) for version, after in pairwise(history.versions(head))]
        first_kept = next(
            (version for version, at in replaced if at > horizon or version >= keep_since), head.version
        )
        protected = tables.protected_versions(head)
        old = [version for version, _ in replaced if version < first_kept and version not in protected]
        if old:
            note_before_erasing(head, location, first_kept)
    # Lance never removes the latest version, so naming it alone removes only abandoned files.
    stats = head.cleanup_old_versions(versions=old or [head.version], error_if_tagged_old_versions=False)
    return stats.old_versions, stats.bytes_removed


def _remove_leftovers(location: Location) -> int:
    """A scratch table goes as a whole, once nothing has been written to it for a week."""
    by_owner: dict[tuple[str, ...], list[tuple[str, datetime]]] = defaultdict(list)
    for batch in tables.open_latest(location).all_files():
        for file in batch.filter(pc.starts_with(batch["path"], f"{FOLDER}/")).to_pylist():
            name = file["path"].removeprefix(f"{FOLDER}/")
            if name.startswith(_TEMPORARY):
                by_owner[tuple(name.split("/")[:2])].append((file["path"], file["last_modified"]))
    paths = [
        path for files in by_owner.values() if all(_is_abandoned(at) for _, at in files) for path, _ in files
    ]
    store = Ledger(location).files

    def delete(path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            store.delete_file(path)

    read_each(location, delete, paths)
    return len(paths)


def _is_abandoned(since: datetime) -> bool:
    return datetime.now(UTC) - since > _ABANDONED_AFTER
