"""What the modes that write whole rows share: stage the result, and swap it for a partition's old rows."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import lance
import pyarrow as pa
from lance.fragment import FragmentMetadata

from lance_late_fetch.arrow.schemas import parse_schema
from lance_late_fetch.changes.selected_rows import SelectedRows
from lance_late_fetch.commit.atomicity import require_atomic_commits
from lance_late_fetch.commit.loop import Operation, delete_staged
from lance_late_fetch.commit.requirements import Requirement, RowsUnchanged
from lance_late_fetch.errors import ComputeAgain, JobError, LateFetchError, RowsChanged, TransientError
from lance_late_fetch.modes.call_figures import note_calls
from lance_late_fetch.modes.kept_rows import KeptRows, refuse_what_cannot_keep_rows
from lance_late_fetch.modes.staging import MOST_FRAGMENTS_FOR_THE_DRIVER, Staging
from lance_late_fetch.modes.transforming import Transforming
from lance_late_fetch.reading.partition import RowsByValue
from lance_late_fetch.reading.source import Table
from lance_late_fetch.reading.takedown_list import ListedKeys
from lance_late_fetch.spec.calls import Called
from lance_late_fetch.spec.explanation import WITHOUT_ORDER
from lance_late_fetch.spec.modes import WritesRows
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.reads import Reads, Selection
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.scope import Scope
from lance_late_fetch.spec.values import PartitionValue, counted, size_text
from lance_late_fetch.table.fields import Layout, layout_of
from lance_late_fetch.table.pins import is_one_table
from lance_late_fetch.writing.destination import Destination, match_columns
from lance_late_fetch.writing.fragments import empty_fragment, write_files
from lance_late_fetch.writing.new_columns import add_columns, unmarking_on_success
from lance_late_fetch.writing.removal import Removal, Remover, Removes, plan_share
from lance_late_fetch.writing.schema_growth import Spread, grow, is_grown
from lance_late_fetch.writing.scratch import scratch_table, staged_table
from lance_late_fetch.writing.withholding import Withholding
from lance_late_fetch.writing.write_task import Staged, Steps, require_rows

log = logging.getLogger(__name__)


def match_rows(
    staging: Staging, mode: WritesRows, partition: Mapping[str, PartitionValue], own_column: str | None = None
) -> tuple[Destination, Steps]:
    """Returns where the result goes, for a partition of the target, and what happens to its rows on the way there."""
    if mode.keep_unchanged:
        refuse_what_cannot_keep_rows(staging)
    result = Result(staging, mode)
    destination = match_columns(
        result.schema,
        staging.target,
        partition,
        merge_schema=mode.merge_schema,
        replace_schema=mode.replaces_schema,
        own_column=own_column,
        new_table=mode.new_table,
    )
    if destination.buckets and staging.is_ordered:
        raise JobError(
            f"The result is ordered, and {staging.target.uri} is stored in {destination.buckets}. {WITHOUT_ORDER} "
            "To drop the buckets, overwrite the table with replace_schema."
        )
    require_atomic_commits(staging.target)
    what = f"What this run would write to {staging.target.uri}"
    listed = staging.takedowns.keys_to_leave_out(
        lambda takedowns: takedowns.in_schema(destination.schema, what)
    )
    return destination, result.steps_to(destination, listed)


def stored_schema(head: lance.LanceDataset | None, mode: WritesRows) -> pa.Schema | None:
    """Returns the columns that the target has, or that `new_table` gives it."""
    declared = mode.new_table and mode.new_table.schema
    if head is not None and not mode.replaces_schema:
        return head.schema
    if not declared:
        return None
    return parse_schema(declared)


class Result:
    """The query's result, after the job's transform."""

    def __init__(self, staging: Staging, mode: WritesRows) -> None:
        self.schema = staging.schema
        #: The columns that the transform makes or changes.
        self.made_columns: list[str] = []
        self._transforming = None
        if staging.transform:
            stored = stored_schema(staging.target.open(), mode)
            transforming = self._transforming = Transforming(staging, stored, keeps_rows=mode.keep_unchanged)
            made = {field.name: field for field in transforming.made}
            self.made_columns = [name for name in made if name not in transforming.shape.untouched]
            # Beside columns that pass it by, one that it replaces keeps its place.
            placed = {*transforming.passing, *made} if transforming.passing else set()
            kept = {field.name: field for field in staging.schema if field.name in placed}
            self.schema = pa.schema([*(kept | made).values(), *transforming.own_fields])

    def steps_to(self, destination: Destination, listed: ListedKeys | None) -> Steps:
        withholding = Withholding(listed, destination) if listed else None
        if self._transforming is None:
            return Steps(withholding=withholding)
        return self._transforming.steps(withholding)


def write_rows(
    staging: Staging, destination: Destination, steps: Steps, kept: KeptRows | None = None
) -> list[Staged]:
    """Writes the result, and runs the checks on it and on the rows that stay."""
    target = staging.target
    staged = write_unlisted(staging, destination, steps)
    rows = sum(task.rows for task in staged)
    if staging.job.target.checks:
        with scratch_table(target, staging.job.attempt.id) as scratch:
            table = staged_table(scratch, destination, staged, kept.as_they_will_be() if kept else None)
            try:
                staging.check(table, rows + (kept.count if kept else 0))
            except JobError:
                delete_staged(target, [file.path for task in staged for file in task.files])
                raise
    size = sum(task.written_bytes for task in staged)
    log.info("Wrote %s, %s. Committing.", counted(rows, "row"), size_text(size))
    staging.cleanup.enter_context(unmarking_on_success(target, destination.additions))
    return staged


def write_result(
    staging: Staging, destination: Destination, steps: Steps, *, may_splice: bool
) -> list[Staged]:
    """Raises if the transform has failed."""
    staged = staging.write(destination, steps, may_splice=may_splice)
    try:
        if steps.caller:
            note_calls(staging, Called.total(task.called for task in staged))
    except LateFetchError:
        delete_staged(destination.store, [file.path for task in staged for file in task.files])
        raise
    return staged


def write_unlisted(staging: Staging, destination: Destination, steps: Steps) -> list[Staged]:
    """Writes the result, and has the commit look for keys that are taken down meanwhile."""
    staged = write_result(staging, destination, steps, may_splice=True)
    withheld = sum(task.rows_withheld for task in staged)
    if withheld:
        log.warning("Left out %s whose keys were taken down.", counted(withheld, "row"))
        staging.takedowns.has_left_rows_out = True

    @cache
    def open_staged() -> Table:
        scratch = scratch_table(staging.target, f"{staging.job.attempt.id}-staged")
        return staged_table(staging.cleanup.enter_context(scratch), destination, staged)

    staging.takedowns.watch(open_staged)
    return staged


def remover_for(staging: Staging, destination: Destination, rows: RowsByValue) -> Remover:
    """Returns what finds the rows to replace. In a large target, the executors search for them first."""
    remover = Remover(staging.target, rows, staging.statistics.of(staging.target))
    if (
        destination.exists
        and rows.columns
        and set(rows.columns).isdisjoint(f.name for f in destination.additions)
    ):
        with staging.target.access("read"):
            ids = [fragment.id for fragment in remover.candidates(staging.target.head(), staging.spread)]
        if len(ids) > MOST_FRAGMENTS_FOR_THE_DRIVER:
            for planned in staging.spread(partial(plan_share, staging.target, rows), ids):
                remover.planned |= planned
    return remover


def own_reads(staging: Staging, replaced: RowsByValue | None) -> list[Requirement]:
    """Returns the requirements of a run that reads its own target: those rows must not have changed."""
    target = staging.target
    statistics = staging.statistics.of(target)
    requirements: list[Requirement] = []
    for name, source in staging.sources.items():
        is_target_as = name == staging.job.query.target_as
        if not (is_target_as or is_one_table(source.store, target)):
            continue
        # The run itself may add columns before it commits.
        selected = partial(SelectedRows, statistics=statistics, existing_columns=source.open().schema.names)
        read = [selected(selection) for selection in staging.selections()[name]]
        if is_target_as:
            if source.store == target:
                since = source.pin
            else:
                since = Pin(target.uri, 0)
            error = ComputeAgain(f"Rows that the query read as {name!r} have changed.")
            requirements.append(RowsUnchanged(since, read, error))
            continue
        if replaced:
            rows = [SelectedRows(Selection(), statistics, replaced, existing_columns=())]
            requirements.append(
                RowsUnchanged(source.pin, rows, _changed_since(source.pin, "the rows to replace"))
            )
        what = f"the rows that the query read as {name!r}"
        requirements.append(RowsUnchanged(source.pin, read, _changed_since(source.pin, what)))
    return requirements


def _changed_since(pin: Pin, what: str) -> RowsChanged:
    return RowsChanged(
        f"{pin.uri} is both source and target, and {what} have changed since version {pin.version} "
        "was pinned. Nothing was published. Clear the snapshot task to pin anew, or use target_as."
    )


def _paths(layout: Layout) -> set[tuple[int, tuple[str, ...]]]:
    return {(number, place.path) for number, place in layout.items()}


def empty_result(removed: int, receipt: Receipt, uri: str) -> JobError:
    return JobError(
        f"The result is empty, and publishing it would remove {counted(removed, 'row')} ({receipt.subject}) "
        f"from {uri}. If that is meant, set allow_empty."
    )


@dataclass(frozen=True)
class RowChange:
    """Adds the staged fragments, and removes what `remover` finds."""

    destination: Destination
    staged: Sequence[Staged]
    #: Its `rows` is what the query produced.
    receipt: Receipt
    scope: Scope
    requirements: Sequence[Requirement]
    remover: Removes | None
    allow_empty: bool
    reads: Reads | None = None
    #: Reaches the executors, for columns that must grow first.
    spread: Spread = field(kw_only=True)

    def __post_init__(self) -> None:
        require_rows(
            self.receipt.rows - (self.receipt.rows_kept or 0), sum(task.rows for task in self.staged)
        )

    @property
    def owned_files(self) -> list[str]:
        return [file.path for task in self.staged for file in task.files]

    @property
    def written_columns(self) -> list[str]:
        destination = self.destination
        return [
            name for name, given in zip(destination.schema.names, destination.filled_by, strict=True) if given
        ]

    @property
    def stable_row_ids(self) -> bool:
        return self.destination.stable_row_ids

    def build(self, head: lance.LanceDataset | None) -> Operation | None:
        if head is None:
            return self._creation()
        destination = self.destination
        stored = {field.name: field.type for field in head.schema}
        layout = layout_of(head.lance_schema)
        if not destination.layout.items() <= layout.items():
            if _paths(destination.layout) <= _paths(layout):
                raise ComputeAgain(f"Columns of {destination.store.uri} have grown meanwhile.")
            raise self._columns_changed()
        if self.owned_files and not is_grown(head, destination.growths):
            grow(destination.store, destination.growths, self.spread)
            return None
        if any(stored.get(field.name) != field.type for field in destination.additions):
            add_columns(destination.store, destination.additions)
            added = destination.store.head().schema
            if any(added.field(field.name).type != field.type for field in destination.additions):
                raise self._columns_changed()
            return None
        fragments = self._fragments_for(layout, head.schema)
        if self.remover:
            removal = self.remover.plan(head)
        else:
            removal = Removal([], [], 0)
        if removal.rows and not (self.receipt.rows or self.allow_empty or self.receipt.rows_withheld):
            raise empty_result(removal.rows, self.receipt, destination.store.uri)
        return lance.LanceOperation.Update(removal.removed_ids, removal.updated, fragments)

    def _creation(self) -> lance.LanceOperation.Overwrite:
        destination = self.destination
        if destination.exists:
            raise TransientError(f"{destination.store.uri} was dropped while this run was writing.")
        _, schema = write_files([], destination)
        fragments = self._fragments_for(layout_of(schema), schema.to_pyarrow())
        if not fragments and destination.file_version and not destination.replaces_schema:
            fragments = [empty_fragment(destination)]
        return lance.LanceOperation.Overwrite(schema, fragments)

    def _fragments_for(self, layout: Layout, schema: pa.Schema) -> list[FragmentMetadata]:
        """Returns the staged fragments if they fit a table. Its other columns must be nullable: they read as null."""
        written = {field.name: field for field in self.destination.schema}
        required = [field.name for field in schema if not field.nullable]
        if not written.keys() <= set(schema.names) or any(
            n not in written or written[n].nullable for n in required
        ):
            raise self._columns_changed()
        fragments = []
        ids = {what: number for number, what in layout.items()}
        for task in (task for task in self.staged if task.fragments):
            if self.destination.changes_columns and ids.keys() >= set(task.layout.values()):
                # The files were written before the new columns had ids. Only the manifest has to know these.
                for fragment in copy.deepcopy(task.fragments):
                    for file in fragment.files:
                        file.fields = [ids[task.layout[number]] for number in file.fields]
                    fragments.append(fragment)
            elif task.layout.items() <= layout.items():
                fragments += task.fragments
            else:
                raise self._columns_changed()
        return fragments

    def _columns_changed(self) -> TransientError:
        return TransientError(
            f"The columns of {self.destination.store.uri} changed while this run was writing, "
            "so nothing was published. A retry writes for the new ones."
        )
