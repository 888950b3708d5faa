"""Looking after a table: compaction, indexes, old versions, and what failed tries have left."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any, TypeVar

import pyarrow.compute as pc

from lance_late_fetch.commit.atomicity import require_atomic_commits
from lance_late_fetch.commit.receipt_log import Outcome, ReceiptLog
from lance_late_fetch.errors import STORE_ERRORS, JobError, brief
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.table import lance_errors, layout
from lance_late_fetch.table.cleaned_history import record_cleanup
from lance_late_fetch.table.history import History
from lance_late_fetch.table.holds import drop_expired_holds, protected_versions
from lance_late_fetch.table.pins import pin_of, version_times
from lance_late_fetch.table.rounds import until_no_conflict
from lance_late_fetch.table.store import Store

log = logging.getLogger(__name__)

T = TypeVar("T")

#: Lance takes a file that no version refers to for abandoned at this age, and so do we.
_ABANDONED_AFTER = timedelta(days=7)
_AUTO_CLEANUP = "lance.auto_cleanup."
_DURATION_PART = re.compile(r"(\d+)\s*([A-Za-zµ]+)")
#: The seconds of each unit in Lance's durations, by how its name starts. The first that matches counts.
_UNITS = {
    "ms": 0,
    "mil": 0,
    "mo": 2_630_016,
    "M": 2_630_016,
    "m": 60,
    "s": 1,
    "h": 3600,
    "d": 86_400,
    "w": 604_800,
    "y": 31_557_600,
}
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
    store: Store,
    *,
    compaction: Mapping[str, Any] | None,
    update_indexes: bool,
    keep_versions_for: timedelta | None,
) -> Maintained:
    """Looks after one table. `compaction=None` skips that step, and `keep_versions_for=None` keeps all."""
    head = store.head()
    require_atomic_commits(store)
    _warn_of_auto_cleanup(store, head.config(), keep_versions_for)
    with store.access("maintain"):
        # This comes first, because the other steps erase the traces of commits.
        undecided_since = _settle_receipts(store)
        holds = drop_expired_holds(store.head(), store)
        removed, added = (
            (0, 0) if compaction is None else _step(store, "compact", lambda: _compact(store, compaction))
        )
        indexes = (
            _step(store, "update the indexes of", lambda: _update_indexes(store)) if update_indexes else []
        )
        versions, size = _clean(store, keep_versions_for, undecided_since)
        leftovers = _remove_leftovers(store)
    return Maintained(
        store.uri, store.head().version, removed, added, indexes, holds, versions, size, leftovers
    )


def _step(store: Store, verb: str, change: Callable[[], T]) -> T:
    def attempt() -> T:
        with store.access(verb):
            return change()

    return until_no_conflict(f"{verb} {store.uri}", attempt)


def _warn_of_auto_cleanup(store: Store, config: Mapping[str, str], keep_for: timedelta | None) -> None:
    """Warns if Lance's auto-cleanup keeps too little. It runs at any commit, and records nothing."""
    settings = {
        key.removeprefix(_AUTO_CLEANUP): value
        for key, value in config.items()
        if key.startswith(_AUTO_CLEANUP)
    }
    if "interval" not in settings:
        return
    parts = _DURATION_PART.findall(settings.get("older_than", ""))
    seconds = sum(
        int(count) * next((s for start, s in _UNITS.items() if unit.startswith(start)), 0)
        for count, unit in parts
    )
    if keep_for is None or timedelta(seconds=seconds) < keep_for:
        log.warning(
            "The auto-cleanup of %s (%s) keeps less than this task was told to keep (%s). It can remove pinned "
            "versions, and history that increments need. Raise %solder_than, or call optimize.disable_auto_cleanup().",
            *(store.uri, ", ".join(f"{key}={value}" for key, value in sorted(settings.items()))),
            *("all versions" if keep_for is None else keep_for, _AUTO_CLEANUP),
        )


def _settle_receipts(store: Store) -> float:
    """Completes the receipts of tries that died at their commit, and removes those that never committed.

    Returns the first version that may yet be the commit of an open receipt.
    """
    receipts, undecided_since = ReceiptLog(store), math.inf
    for entry in (entry for entry in receipts.entries() if entry.receipt.target_version is None):
        settled = receipts.settle(entry)
        if settled.receipt.target_version:
            receipts.store_entry(replace(entry, receipt=settled.receipt))
        elif settled.outcome is Outcome.NOT_COMMITTED:
            if _is_abandoned(datetime.fromisoformat(entry.receipt.started_at)):
                receipts.withdraw(entry)
            else:
                undecided_since = min(undecided_since, entry.read_version + 1)
    return undecided_since


def _compact(store: Store, given: Mapping[str, Any]) -> tuple[int, int]:
    dataset = store.head()
    table = Table(pin_of(dataset, store), store)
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
            return _compact(store, {**given, "defer_index_remap": True})
        if not given or (
            isinstance(error, STORE_ERRORS)
            and not lance_errors.is_invalid(error)
            and not str(error).startswith("Invalid")
        ):
            raise
        raise JobError(f"Lance does not take the compaction options {dict(given)}: {brief(error)}") from None
    return metrics.fragments_removed, metrics.fragments_added


def _update_indexes(store: Store) -> list[str]:
    dataset = store.head()
    dataset.optimize.optimize_indices()
    return sorted(index.name for index in dataset.describe_indices())


def _clean(store: Store, keep_for: timedelta | None, keep_since: float) -> tuple[int, int]:
    """Removes old versions. A version's age counts from when the next one came: until then, a job may pin it."""
    head = store.head()
    history, old = History(store, head), []
    if keep_for is not None:
        times, horizon = version_times(head), datetime.now(UTC) - keep_for
        replaced = [(version, times[after]) for version, after in pairwise(history.versions)]
        first_kept = next(
            (version for version, at in replaced if at > horizon or version >= keep_since), head.version
        )
        protected = protected_versions(head)
        old = [version for version, _ in replaced if version < first_kept and version not in protected]
        if old:
            *removed, kept = (commit for version in (*old, first_kept) if (commit := history.commit(version)))
            record_cleanup(store, removed, kept)
    # Lance never removes the latest version, so naming it alone removes only abandoned files.
    stats = head.cleanup_old_versions(versions=old or [head.version], error_if_tagged_old_versions=False)
    return stats.old_versions, stats.bytes_removed


def _remove_leftovers(store: Store) -> int:
    """Removes the temporary files of failed tries. A scratch table goes as a whole, once all of it is old."""
    by_owner: dict[str, list[tuple[str, datetime]]] = defaultdict(list)
    for batch in store.head().all_files():
        for file in batch.filter(pc.starts_with(batch["path"], f"{layout.FOLDER}/")).to_pylist():
            if owner := layout.owner_of_temporary(file["path"]):
                by_owner[owner].append((file["path"], file["last_modified"]))
    paths = [
        path for files in by_owner.values() if all(_is_abandoned(at) for _, at in files) for path, _ in files
    ]
    store.each(store.delete, paths)
    return len(paths)


def _is_abandoned(since: datetime) -> bool:
    return datetime.now(UTC) - since > _ABANDONED_AFTER
