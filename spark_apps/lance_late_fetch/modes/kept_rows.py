"""`keep_unchanged`: finds the rows of the target that the result has too, and leaves them where they are."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import lance
import pyarrow as pa

from lance_late_fetch.changes.selected_rows import SelectedRows
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.commit.requirements import Requirement, RowsUnchanged
from lance_late_fetch.errors import ComputeAgain, JobError
from lance_late_fetch.keeping.comparison import OldRows, compare
from lance_late_fetch.modes.staging import MOST_FRAGMENTS_FOR_THE_DRIVER, Staging
from lance_late_fetch.reading.partition import (
    RowsByValue,
    partition_type,
    rows_by_values,
    value_text,
)
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.spec.explanation import ORDERED_RESULT
from lance_late_fetch.spec.increment import COLUMN as INCREMENT
from lance_late_fetch.spec.modes import Revert, WritesRows
from lance_late_fetch.spec.query import quoted
from lance_late_fetch.spec.reads import Selection
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.receipt_formats import Entry
from lance_late_fetch.spec.scope import (
    PartitionScope,
    PartitionsScope,
    covers,
    is_of_whole_rows,
    is_series_tag,
    may_overlap,
    overlaps,
)
from lance_late_fetch.spec.values import PartitionText, counted
from lance_late_fetch.table.fragments import fragment_at, fragments_of, ids_by_state, state_of
from lance_late_fetch.table.pins import pin_of
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.removal import Planned, Removal, removal_of
from lance_late_fetch.writing.scratch import Staying, scratch_table, staged_table

log = logging.getLogger(__name__)

#: The values of a scope's columns → rows.
RowCounts = Counter[tuple[object, ...]]


@dataclass(frozen=True)
class KeptRows:
    """The outcome of the comparison. It removes the rows that do not stay."""

    old: OldRows
    #: Those that were there, by partition.
    old_rows: RowCounts
    planned: Planned
    unchanged: Requirement

    @property
    def count(self) -> int:
        return self.old_rows.total() - sum(rows for rows, _ in self.planned.values())

    def check(self, log: ReceiptLog) -> Collection[int] | None:
        """It is also the requirement that nobody has changed the rows that were compared."""
        return self.unchanged.check(log)

    def plan(self, head: lance.LanceDataset) -> Removal:
        states = ids_by_state(head)
        if not self.planned.keys() <= states.keys():
            raise ComputeAgain("Fragments with rows to remove have changed.")
        return removal_of({state: states[state] for state in self.planned}, self.planned)

    def as_they_will_be(self) -> Staying:
        dataset = self.old.source.table.open()
        before = [fragment_at(dataset, number).metadata for number in self.old.fragment_ids]
        after = [self.planned.get(state_of(fragment), (0, fragment))[1] for fragment in before]
        return Staying(dataset, [fragment for fragment in after if fragment is not None], self.old.scope)


def refuse_what_cannot_keep_rows(staging: Staging) -> None:
    if staging.is_ordered:
        raise JobError(ORDERED_RESULT)
    if has_increments(staging.log):
        raise JobError(
            f"Increments are written to {staging.target.uri}, and keep_unchanged cannot tell which of its rows they "
            "own. Leave it out, or write to a new table."
        )


def has_increments(log: ReceiptLog) -> bool:
    """Those of an upsert leave no column."""
    has_their_column = log.history is not None and INCREMENT in log.history.head.schema.names
    return has_their_column or any(is_series_tag(name.scope_tag) for name in log.names)


def keep_unchanged(staging: Staging, destination: Destination, scope: RowsByValue) -> KeptRows | None:
    """Narrows the staging's result to the rows that the target lacks. Returns None if no row can stay."""
    if not destination.exists or not set(scope.columns).isdisjoint(
        each.name for each in destination.additions
    ):
        return None
    target = staging.target
    head = target.head()
    takedowns = staging.takedowns.at_start
    table = Table(pin_of(head, target), target, hidden=takedowns.in_version(head) if takedowns else None)
    statistics = staging.statistics.of(target)
    with target.access("read"):
        candidates = statistics.candidates(head, fragments_of(head), scope.conditions, staging.spread)
    fragment_ids = [fragment.id for fragment in candidates]
    old_rows = count_by_partition(staging, table, scope, fragment_ids)
    if not old_rows.total():
        return None

    compared = _compared_columns(staging, destination, scope, old_rows)
    read = SelectedRows(Selection((*scope.columns, *compared)), statistics, scope, head.schema.names)
    error = ComputeAgain("Rows that the result was compared with have changed.")
    old = OldRows(Source("the target", table, staging.statistics), scope, fragment_ids)
    new, planned = compare(staging.relations, staging.light(), old, destination, compared)
    staging.go_on_with(new)
    kept = KeptRows(old, old_rows, planned, RowsUnchanged(table.pin, [read], error))
    log.info("%s of the target stay as they are.", counted(kept.count, "row"))
    return kept


def with_kept_rows(receipt: Receipt, mode: WritesRows, kept: KeptRows | None) -> Receipt:
    """The receipt's `rows` is then the whole result."""
    if not mode.keep_unchanged:
        return receipt
    count = kept.count if kept else 0
    return replace(receipt, rows=receipt.rows + count, rows_kept=count)


def count_by_partition(
    staging: Staging, table: Table, scope: RowsByValue, fragment_ids: Sequence[int]
) -> RowCounts:
    count = partial(_count, table, scope)
    if len(fragment_ids) <= MOST_FRAGMENTS_FOR_THE_DRIVER or not scope.columns:
        return count(fragment_ids)
    return sum(staging.spread(count, fragment_ids), Counter())


def _count(table: Table, scope: RowsByValue, fragment_ids: Sequence[int]) -> RowCounts:
    dataset = table.open()
    fragments = [fragment_at(dataset, number) for number in fragment_ids]
    if not scope.columns:
        return Counter({(): sum(fragment.metadata.num_rows for fragment in fragments)})
    schema = pa.schema((name, partition_type(dataset.schema.field(name))) for name in scope.columns)
    counts: RowCounts = Counter()
    with table.store.access("read"):
        for batch in dataset.scanner(scope.columns, fragments=fragments).to_batches() if fragments else ():
            counts.update(rows_by_values(batch.filter(scope.contains(batch)), schema))
    return counts


def _compared_columns(
    staging: Staging, destination: Destination, scope: RowsByValue, old_rows: RowCounts
) -> list[str]:
    """Returns the result's columns, and those that were taken out of the query."""
    names = destination.schema.names
    lacking = {name for name, filler in zip(names, destination.filled_by, strict=True) if filler is None}
    candidates = lacking - set(scope.columns)
    taken_out: set[str] = set()
    if candidates:
        partitions = [dict(zip(scope.columns, map(value_text, values), strict=True)) for values in old_rows]
        for entry in _last_runs(staging.log, partitions):
            taken_out.update(entry.written_columns or _columns_with_values(staging, entry, scope, candidates))
    return [name for name in names if name not in lacking or name in taken_out & candidates]


def _last_runs(log: ReceiptLog, partitions: Sequence[PartitionText]) -> Iterator[Entry]:
    """Yields the runs of queries whose rows the partitions have."""
    pending = list(map(PartitionScope, partitions))
    scope = pending[0] if len(pending) == 1 else PartitionsScope(partitions)
    reverted_to = math.inf
    for entry in log.newest_first(
        lambda name: is_of_whole_rows(name.scope_tag) and may_overlap(scope, name.scope_tag)
    ):
        mode = entry.receipt.mode
        is_wanted = (mode.replaces_partitions or mode is Revert) and overlaps(
            entry.scope, PartitionsScope([each.values for each in pending])
        )
        if not is_wanted or not (settled := log.settle(entry)).outcome.may_stand:
            continue
        receipt = settled.receipt
        if mode is Revert:  # it writes every column, also those that other jobs have added
            reverted_to = min(reverted_to, *(pin.version for pin in receipt.pins))
            continue
        yield replace(entry, receipt=receipt)
        if (receipt.target_version or 0) <= reverted_to:
            pending = [each for each in pending if not covers(entry.scope, each)]
        if not pending:
            return


def _columns_with_values(
    staging: Staging, entry: Entry, scope: RowsByValue, names: Collection[str]
) -> list[str]:
    """A receipt of release 0.3.0 does not name its columns, but its version shows them for as long as that is kept."""
    target = staging.target
    version = entry.receipt.target_version
    dataset = target.open(version) if version else None
    if dataset is None or not set(scope.columns) <= set(dataset.schema.names):
        return []
    found = []
    with target.access("read"):
        candidates = staging.statistics.of(target).candidates(
            dataset, fragments_of(dataset), scope.conditions
        )
        fragments = [fragment_at(dataset, each.id) for each in candidates]
        for name in set(names).intersection(dataset.schema.names) if fragments else ():
            scan = dataset.scanner(
                scope.columns, f"{quoted(name)} IS NOT NULL", fragments=fragments, with_row_address=True
            )
            if any(len(batch.filter(scope.contains(batch))) for batch in scan.to_batches()):
                found.append(name)
    return found


def count_kept(staging: Staging, destination: Destination, kept: KeptRows) -> RowCounts:
    """Returns the rows that stay, by partition. Each partition that had rows is there."""
    with scratch_table(staging.target, f"{staging.job.attempt.id}-kept") as scratch:
        table = staged_table(scratch, destination, [], kept.as_they_will_be())
        counts = count_by_partition(staging, table, kept.old.scope, list(table.open().fragment_ids()))
    return Counter({values: counts[values] for values in kept.old_rows})
