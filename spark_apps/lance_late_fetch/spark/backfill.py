"""A run that adds or refreshes columns of its source, without rewriting the others.

The transform's values are staged once, beside their rows' addresses. They are then merged into each
fragment's column, again if another writer changes that fragment before the commit.
"""

from dataclasses import dataclass, replace
from functools import partial

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

from lance_late_fetch.commit.loop import commit
from lance_late_fetch.commit.receipt_log import Footprint
from lance_late_fetch.errors import JobError, TransientError
from lance_late_fetch.modes.column_merge import PINNED_ADDRESS, Merge, Merged, moved_from, state_of
from lance_late_fetch.modes.replace import require_rows
from lance_late_fetch.reading.source import Table
from lance_late_fetch.spark.failures import diagnosed
from lance_late_fetch.spark.sizing import cores
from lance_late_fetch.spark.staging import Work, staging, with_known_types
from lance_late_fetch.spark.workers import MergeTask, answers
from lance_late_fetch.spec.job import Target
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.table import pins as tables
from lance_late_fetch.writing.destination import match_columns, prepare_columns
from lance_late_fetch.writing.fragments import layout_of
from lance_late_fetch.writing.scratch import scratch_location, staged_table
from lance_late_fetch.writing.transform import with_addresses


def backfill_columns(work: Work) -> Receipt:
    (source,) = work.inputs.stand_ins.values()
    with scratch_location(work.target, work.attempt.id) as scratch, staging(work) as stage:
        assert stage.transform is not None
        shape = stage.shape()
        made = with_known_types(shape, tables.open_latest(work.target).schema, stage.transform.name)
        made = tuple(field for field in made if field.name not in shape.handed_on)
        if shape.reordered:
            raise JobError(
                f"Transform {stage.transform.name} reorders the rows. Return them in the order given."
            )
        if not made:
            raise JobError(f"Transform {stage.transform.name} adds or changes no column.")
        stored = prepare_columns(made, work.target)
        renamed = [field.with_name(name) for field, name in zip(made, stored, strict=True)]
        destination = match_columns(
            [*renamed, pa.field(PINNED_ADDRESS, pa.int64())], Target(scratch.uri, {}), scratch
        )
        names = [*stored, PINNED_ADDRESS]
        stage.write(destination, partial(with_addresses, stage.transform, made, shape.handed_on, names))
        values = staged_table(scratch, destination, stage.staged)
        require_rows(sum(task.rows_produced for task in stage.staged), values.open().count_rows())
        if work.checks:
            stage.check(work.checks, values)
        inputs = tuple(column.name for field in stage.plan.fields for column in source.named(field.name))
        spark = work.inputs.frame.sparkSession
        change = _Columns(spark, source.table, values, tuple(stored), inputs, work.secrets)
        size = sum(merged.new_bytes for merged in change.merged.values())
        return commit(work.target, replace(stage.receipt(), columns=stored, written_bytes=size), change)


@dataclass
class _Columns:
    spark: SparkSession
    pinned: Table
    values: Table
    columns: tuple[str, ...]
    inputs: tuple[str, ...]
    secrets: tuple[str, ...]

    def __post_init__(self) -> None:
        self.merged: dict[int, Merged] = {}
        touched = set()
        for batch in self.values.open().to_batches([PINNED_ADDRESS]):
            touched.update(pc.shift_right(batch[0], 32).unique().to_pylist())
        head = tables.open_latest(self.pinned.location)
        self._layout = self._layout_at(head)
        self._merge_at(head, sorted(touched))

    @property
    def files(self) -> list[str]:
        return [path for merged in self.merged.values() for path in merged.new_files]

    @property
    def footprint(self) -> Footprint:
        return {str(fragment_id): merged.footprint for fragment_id, merged in self.merged.items()}

    def plan(self, head: lance.LanceDataset | None) -> lance.LanceOperation.Update | None:
        if head is None or self._layout_at(head) != self._layout:
            raise TransientError(f"The columns of {self.pinned.pin.uri} changed while this run was writing.")
        if stale := [
            i for i, merged in self.merged.items() if merged.state != state_of(head.get_fragment(i))
        ]:
            self._merge_at(head, stale)
            return None
        live = [merged for merged in self.merged.values() if merged.updated is not None]
        return lance.LanceOperation.Update(
            updated_fragments=[merged.updated for merged in live if merged.updated],
            fields_modified=sorted({field for merged in live for field in merged.modified_fields}),
            update_mode="rewrite_columns",
            updated_fragment_offsets={merged.fragment_id: merged.offsets for merged in live},
        )

    def _layout_at(self, head: lance.LanceDataset) -> object:
        return {i: what for i, what in layout_of(head.lance_schema).items() if what[0][0] in self.columns}

    def _merge_at(self, head: lance.LanceDataset, fragment_ids: list[int]) -> None:
        if not fragment_ids:
            return
        location = self.pinned.location
        # Opened anew, so that a table recreated under this URI is noticed.
        moved = moved_from(tables.open_pinned(self.pinned.pin, location), head)
        at_head = Table(tables.pin_of(head, location), location)
        merge = Merge(self.pinned, at_head, self.values, self.columns, self.inputs, moved)
        tasks = min(cores(self.spark), len(fragment_ids))
        groups = [group.tolist() for group in np.array_split(sorted(fragment_ids), tasks)]
        self.spark.sparkContext.setJobDescription("Merge the columns into their fragments")
        with diagnosed():
            parts = answers(self.spark.range(0, tasks, 1, tasks), MergeTask(merge, groups, self.secrets))
        for part in parts:
            self.merged |= {merged.fragment_id: merged for merged in part}
