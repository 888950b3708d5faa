"""The functions that run in Spark's Python workers. They get plain values, and open tables themselves."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame

from lance_late_fetch.arrow.cast import conform_column
from lance_late_fetch.errors import STORE_ERRORS, TransientError, brief
from lance_late_fetch.modes.column_merge import Merge
from lance_late_fetch.reading.assemble import Assembler, Output
from lance_late_fetch.reading.scan import Scan
from lance_late_fetch.spark.task_counters import Recorder
from lance_late_fetch.spec.table import redact
from lance_late_fetch.table.pins import open_latest
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.fragments import stage
from lance_late_fetch.writing.removal import Remover
from lance_late_fetch.writing.task_progress import Beacon
from lance_late_fetch.writing.transform import Rows, Transform

Task = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]


@dataclass(frozen=True)
class ScanTask:
    scan: Scan
    secrets: tuple[str, ...]
    record: Recorder | None

    def __call__(self, task_numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with _store_errors_without(self.secrets):
            for batch in task_numbers:
                for task in batch[0].to_pylist():
                    rows = size = 0
                    for scanned in self.scan.read(task):
                        rows, size = rows + scanned.num_rows, size + scanned.nbytes
                        yield scanned
                    if self.record:
                        self.record(task, rows, size)


@dataclass(frozen=True)
class WriteTask:
    outputs: tuple[Output, ...]
    destination: Destination
    secrets: tuple[str, ...]
    transform: Callable[[Rows], Rows] | None
    record: Recorder
    beacon: Beacon

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        context = TaskContext.get()
        assert context is not None
        signal = partial(self.beacon.signal, context.partitionId())
        with _store_errors_without(self.secrets):
            try:
                signal(0, 0)
                staged = stage(batches, Assembler(self.outputs), self.destination, self.transform, signal)
            finally:
                self.beacon.clear()
        self.record(context.partitionId(), staged.rows_received, staged.fetched_bytes)
        yield _answer(staged)


@dataclass(frozen=True)
class SampleTask:
    outputs: tuple[Output, ...]
    transform: Transform
    secrets: tuple[str, ...]

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with _store_errors_without(self.secrets):
            shape = self.transform.shape(Assembler(self.outputs).assemble(batches))
        yield _answer(shape)


@dataclass(frozen=True)
class FetchTask:
    """Hands the fetched values to Spark, for people's own apps."""

    outputs: tuple[Output, ...]
    schema: pa.Schema
    secrets: tuple[str, ...]

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with _store_errors_without(self.secrets):
            for rows in Assembler(self.outputs).assemble(batches):
                arrays = [conform_column(rows.columns[field.name], field) for field in self.schema]
                yield pa.record_batch(arrays, schema=self.schema)


@dataclass(frozen=True)
class MergeTask:
    merge: Merge
    groups: list[list[int]]
    secrets: tuple[str, ...]

    def __call__(self, task_numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with _store_errors_without(self.secrets):
            groups = [self.groups[number] for batch in task_numbers for number in batch[0].to_pylist()]
            merged = [each for group in groups for each in self.merge.into(group)]
        yield _answer(merged)


@dataclass(frozen=True)
class RemovalTask:
    destination: Destination
    tasks: int
    secrets: tuple[str, ...]

    def __call__(self, task_numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with _store_errors_without(self.secrets):
            remover, fragments = (
                Remover(self.destination),
                open_latest(self.destination.location).get_fragments(),
            )
            for task in (number for batch in task_numbers for number in batch[0].to_pylist()):
                remover.plan(
                    [fragment for fragment in fragments if fragment.fragment_id % self.tasks == task]
                )
        yield _answer(remover.planned)


def answers(rows: DataFrame, task: Task) -> list[Any]:
    return collected(answering(rows, task))


def answering(rows: DataFrame, task: Task) -> DataFrame:
    return rows.mapInArrow(lambda batches: task(batches), "answer binary")


def collected(frame: DataFrame) -> list[Any]:
    """Spark returns one answer per task, in order, however often it ran the task."""
    return [pickle.loads(row[0]) for row in frame.collect()]


def _answer(value: object) -> pa.RecordBatch:
    return pa.record_batch({"answer": [pickle.dumps(value)]})


@contextmanager
def _store_errors_without(secrets: tuple[str, ...]) -> Iterator[None]:
    """Spark copies a worker's exception into its log, its UI and the event log."""
    try:
        yield
    except STORE_ERRORS as error:
        raise TransientError(redact(brief(error), secrets)) from None
