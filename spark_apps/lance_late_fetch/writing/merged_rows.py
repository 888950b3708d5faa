"""Writes staged rows again: into buckets, or with what an upsert's rows take over from those that they replace."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa
from lance.fragment import RowIdSequence

from lance_late_fetch.reading.assemble import Assembler, Lookup, Output
from lance_late_fetch.reading.keys import NEW, OLD, ROW_ID
from lance_late_fetch.reading.source import Table
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.splice.plan import plan_splices
from lance_late_fetch.writing.write_task import Staged, stage


@dataclass(frozen=True)
class MergedRows:
    """A task. For an upsert it gets the matches of the staged rows, those that replace a row first."""

    outputs: tuple[Output, ...]
    destination: Destination
    keeps_row_ids: bool = False

    @classmethod
    def of(cls, staged: Table, old: Table, destination: Destination, *, may_splice: bool) -> "MergedRows":
        """The columns that the staged rows lack are taken from the old ones."""
        given = staged.open().schema.names
        outputs = tuple(
            Output(
                field.with_nullable(True),
                lookups=(
                    Lookup(staged, field.name, NEW) if field.name in given else Lookup(old, field.name, OLD),
                ),
            )
            for field in destination.schema
        )
        copying = cls.copying(outputs, destination, may_splice=may_splice)
        return replace(copying, keeps_row_ids=old.open().has_stable_row_ids)

    @classmethod
    def copying(
        cls, outputs: tuple[Output, ...], destination: Destination, *, may_splice: bool
    ) -> "MergedRows":
        """The outputs are the destination's columns."""
        stored = {field.name: field for field in destination.schema}
        spliced = {}
        if may_splice:
            unseen = {name: stored[name] for name in stored.keys() - destination.inspected_columns}
            spliced = plan_splices(outputs, unseen, destination.file_version, stored)[0]
        destination = replace(destination, filled_by=tuple(stored), spliced=spliced)
        return cls(outputs, destination)

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Staged:
        ids: list[pa.Array] = []

        def noting_ids() -> Iterator[pa.RecordBatch]:
            for batch in batches:
                if self.keeps_row_ids:
                    ids.append(batch[ROW_ID].drop_null())
                yield batch

        staged = stage(
            noting_ids(), Assembler(self.outputs, tuple(self.destination.spliced)), self.destination
        )
        # Lance binds the ids to a fragment's first rows, and gives the others new ones.
        left = pa.chunked_array(ids, pa.int64()).cast(pa.uint64())
        for fragment in staged.fragments if self.keeps_row_ids else ():
            own = left[: fragment.physical_rows]
            left = left[fragment.physical_rows :]
            fragment.row_id_meta = None
            if len(own):
                fragment.row_id_meta = RowIdSequence(own).to_inline_metadata()
        return staged
