"""What the modes that write whole rows share: stage the result, and swap it for a partition's old rows."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import lance
import pyarrow as pa
from lance.fragment import FragmentMetadata

from lance_late_fetch.changes.changed_rows import Selection
from lance_late_fetch.commit.atomicity import require_atomic_commits
from lance_late_fetch.commit.loop import Operation, delete_staged
from lance_late_fetch.commit.requirements import Requirement, RowsUnchanged
from lance_late_fetch.errors import JobError, TransientError
from lance_late_fetch.modes.staging import Staging
from lance_late_fetch.spec.modes import WritesRows
from lance_late_fetch.spec.receipt import Receipt, size_text
from lance_late_fetch.spec.scope import Scope
from lance_late_fetch.spec.values import PartitionValue, partition_label
from lance_late_fetch.table.fields import Layout, layout_of
from lance_late_fetch.table.pins import is_one_table
from lance_late_fetch.writing.destination import Destination, match_columns
from lance_late_fetch.writing.fragments import Staged, require_rows, write_files
from lance_late_fetch.writing.new_columns import add_columns, unmarking_on_success
from lance_late_fetch.writing.removal import Removal, Remover
from lance_late_fetch.writing.scratch import scratch_table, staged_table
from lance_late_fetch.writing.transform import with_known_types

log = logging.getLogger(__name__)

_FRAGMENTS_PER_TASK = 500


def stage_rows(
    staging: Staging, mode: WritesRows, partition: Mapping[str, PartitionValue], own_column: str | None = None
) -> tuple[Destination, list[Staged]]:
    """Writes the result for a partition of the target, and runs the checks on it."""
    schema, transform, target = staging.schema, None, staging.target
    if staging.transform:
        head = target.open()
        fields = with_known_types(
            staging.shape(), None if head is None else head.schema, staging.transform.name
        )
        schema, transform = pa.schema(fields), partial(staging.transform.apply, fields=fields)
    destination = match_columns(
        schema, target, partition, merge_schema=mode.merge_schema, own_column=own_column
    )
    require_atomic_commits(target)
    staged = staging.write(destination, transform)
    if staging.job.target.checks:
        with scratch_table(target, staging.job.attempt.id) as scratch:
            try:
                staging.check(staged_table(scratch, destination, staged))
            except JobError:
                delete_staged(target, [file.path for task in staged for file in task.files])
                raise
    rows, size = sum(task.rows for task in staged), sum(task.written_bytes for task in staged)
    log.info("Wrote %s rows, %s. Committing.", f"{rows:,}", size_text(size))
    staging.cleanup.enter_context(unmarking_on_success(target, destination.additions))
    return destination, staged


def remover_for(staging: Staging, destination: Destination) -> Remover:
    """Returns what finds the partition's rows. In a large target, the executors search for them first."""
    remover = Remover(staging.target, destination.partition)
    columns = destination.partition.values.keys()
    if destination.exists and columns and columns.isdisjoint(field.name for field in destination.additions):
        tasks = min(staging.cores, len(staging.target.head().fragment_ids()) // _FRAGMENTS_PER_TASK)
        if tasks >= 2:
            for planned in staging.map(
                partial(remover.plan_share, tasks), range(tasks), "Find the rows to replace"
            ):
                remover.planned |= planned
    return remover


def own_reads(staging: Staging, replaced: Destination | None) -> list[Requirement]:
    """Returns the requirements of a run that reads its own target: those rows must not have changed."""
    requirements: list[Requirement] = []
    for name, source in staging.sources.items():
        if is_one_table(source.store, staging.target):
            if replaced:
                what = f"the rows to replace ({partition_label(replaced.partition.text) or 'all rows'})"
                requirements.append(
                    RowsUnchanged(source.pin, [Selection(partition=replaced.partition.values)], what)
                )
            requirements.append(
                RowsUnchanged(source.pin, staging.reads(name), f"the rows that the query read as {name!r}")
            )
    return requirements


@dataclass(frozen=True)
class RowChange:
    """Adds the staged fragments, and removes what `remover` finds."""

    destination: Destination
    staged: Sequence[Staged]
    #: Its `rows` is what the query produced.
    receipt: Receipt
    scope: Scope
    requirements: Sequence[Requirement]
    remover: Remover | None
    allow_empty: bool

    def __post_init__(self) -> None:
        require_rows(self.receipt.rows, sum(task.rows for task in self.staged))

    @property
    def owned_files(self) -> list[str]:
        return [file.path for task in self.staged for file in task.files]

    def build(self, head: lance.LanceDataset | None) -> Operation | None:
        if head is None:
            return self._creation()
        destination, stored = self.destination, {field.name: field.type for field in head.schema}
        layout = layout_of(head.lance_schema)
        if not destination.layout.items() <= layout.items():
            raise self._columns_changed()
        if any(stored.get(field.name) != field.type for field in destination.additions):
            add_columns(destination.store, destination.additions)
            added = destination.store.head().schema
            if any(added.field(field.name).type != field.type for field in destination.additions):
                raise self._columns_changed()
            return None
        fragments = self._fragments_for(layout, head.schema)
        removal = self.remover.plan(head.get_fragments()) if self.remover else Removal([], [], 0)
        if removal.rows and not fragments and not self.allow_empty:
            raise JobError(
                f"The result is empty, and publishing it would remove {removal.rows:,} rows "
                f"({self.receipt.subject}) from {destination.store.uri}. If that is meant, set allow_empty."
            )
        return lance.LanceOperation.Update(removal.removed_ids, removal.updated, fragments)

    def _creation(self) -> lance.LanceOperation.Overwrite:
        destination = self.destination
        if destination.exists:
            raise TransientError(f"{destination.store.uri} was dropped while this run was writing.")
        if not self.owned_files:  # no file fixes the file version, so it will be the newest
            destination = replace(destination, file_version=None)
        _, schema = write_files([], destination)
        return lance.LanceOperation.Overwrite(
            schema, self._fragments_for(layout_of(schema), schema.to_pyarrow())
        )

    def _fragments_for(self, layout: Layout, schema: pa.Schema) -> list[FragmentMetadata]:
        """Returns the staged fragments if they fit a table. Its other columns must be nullable: they read as null."""
        written = {field.name: field for field in self.destination.schema}
        required = [field.name for field in schema if not field.nullable]
        if not written.keys() <= set(schema.names) or any(
            n not in written or written[n].nullable for n in required
        ):
            raise self._columns_changed()
        fragments, ids = [], {what: number for number, what in layout.items()}
        for task in (task for task in self.staged if task.fragments):
            if self.destination.additions and ids.keys() >= set(task.layout.values()):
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
