"""What a worker does with its share of the result: it fetches, transforms and writes it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import pyarrow as pa
from lance.fragment import DataFile, FragmentMetadata

from lance_late_fetch.errors import TransientError
from lance_late_fetch.reading.assemble import Assembler, Rows
from lance_late_fetch.reading.partition import rows_by_values
from lance_late_fetch.spec.calls import Called
from lance_late_fetch.table.fields import Layout, layout_of
from lance_late_fetch.writing.bucket_labels import Labeller
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.fragments import write_files
from lance_late_fetch.writing.splice.fragments import write_spliced
from lance_late_fetch.writing.splice.outcome import Spliced
from lance_late_fetch.writing.withholding import Withholding


@dataclass(frozen=True)
class Staged:
    """What one task wrote. No reader sees it before the driver commits."""

    fragments: list[FragmentMetadata]
    layout: Layout
    rows_received: int
    #: Differs from the rows received if a transform adds or drops rows.
    rows_produced: int
    #: (address column, source column) → the bytes taken, at their size in memory.
    fetched: dict[tuple[str, str], int]
    #: By the values of `Destination.counted_by`.
    rows_by_partition: Counter[tuple[object, ...]]
    #: By the names of `Destination.spliced`.
    spliced: dict[str, Spliced]
    #: The rows that were left out because their keys were taken down, and their values of `Destination.counted_by`.
    rows_withheld: int = 0
    withheld_from: frozenset[tuple[object, ...]] = frozenset()
    called: Called = field(default_factory=Called)

    @property
    def fetched_bytes(self) -> int:
        return sum(self.fetched.values())

    @property
    def rows(self) -> int:
        return sum(fragment.physical_rows for fragment in self.fragments)

    @property
    def written_bytes(self) -> int:
        return sum(file.file_size_bytes or 0 for file in self.files)

    @property
    def files(self) -> list[DataFile]:
        return [file for fragment in self.fragments for file in fragment.files]


class TransformCalls(Protocol):
    """The calls of a transform in one task."""

    def batches(self, stream: Iterable[Rows]) -> Iterator[Rows]: ...

    def apply(self, rows: Rows) -> Rows: ...


class Calling(Protocol):
    @property
    def is_per_row(self) -> bool: ...

    def run(self, work: Callable[[Any], Staged]) -> tuple[Staged | None, Called]:
        """Gives `work` the task's TransformCalls. It returns None if the task has failed, with the error in Called."""


@dataclass(frozen=True)
class Steps:
    """What happens to the rows between their fetch and their write."""

    #: Before the transform, and after it.
    withholding_first: Withholding | None = None
    caller: Calling | None = None
    withholding: Withholding | None = None
    #: The query's columns that pass the transform by, and those that it may hand on as they are.
    passing: frozenset[str] = frozenset()
    untouched: frozenset[str] = frozenset()
    #: Gets the rows before the transform and after it, and returns those to write.
    finish: Callable[[Rows, Rows], Rows] | None = None


def stage(
    batches: Iterable[pa.RecordBatch],
    assembler: Assembler,
    destination: Destination,
    steps: Steps = Steps(),
    on_progress: Callable[[int, int], None] = lambda rows, size: None,
) -> Staged:
    write = partial(_Task(assembler, destination, steps, on_progress).write, batches)
    if steps.caller is None:
        return write(None)
    staged, called = steps.caller.run(write)
    return replace(staged or Staged([], {}, 0, 0, {}, Counter(), {}), called=called)


class _Task:
    def __init__(
        self,
        assembler: Assembler,
        destination: Destination,
        steps: Steps,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self._assembler = assembler
        self._destination = destination
        self._steps = steps
        self._on_progress = on_progress
        self._produced = 0
        self._by_partition: Counter[tuple[object, ...]] = Counter()
        self._withheld = 0
        self._withheld_from: set[tuple[object, ...]] = set()
        self._spliced = {name: Spliced() for name in destination.spliced}
        self._labeller = Labeller(destination.buckets)

    def write(self, batches: Iterable[pa.RecordBatch], calls: TransformCalls | None) -> Staged:
        destination = self._destination
        rest = self._result(batches, calls)
        first: list[FragmentMetadata] = []
        ids = None
        if self._spliced:
            ids = layout_of(write_files([], destination)[1])
            outcomes = {
                destination.schema.names[destination.filled_by.index(name)]: each
                for name, each in self._spliced.items()
            }
            first, rest = write_spliced(
                rest, destination, self._arranged, ids, outcomes, self._report, self._labeller
            )
        arranged = (batch for rows in rest for batch in self._arranged(destination, rows))
        fragments, schema = write_files(arranged, destination, self._labeller)
        if ids is not None and fragments and not ids.items() <= layout_of(schema).items():
            raise TransientError(
                f"The columns of {destination.store.uri} changed while this run was writing."
            )
        return Staged(
            [*first, *fragments],
            ids or layout_of(schema),
            self._assembler.rows_received,
            self._produced,
            self._fetched(),
            self._by_partition,
            self._spliced,
            self._withheld,
            frozenset(self._withheld_from),
        )

    def _result(self, batches: Iterable[pa.RecordBatch], calls: TransformCalls | None) -> Iterator[Rows]:
        steps = self._steps
        stream = (
            self._without_listed(rows, steps.withholding_first) for rows in self._assembler.assemble(batches)
        )
        done = 0
        for given in calls.batches(stream) if calls else stream:
            rows = _beside(given, calls.apply(given), steps.passing) if calls else given
            if steps.finish and rows.count:
                rows = steps.finish(given, rows)
            rows = self._without_listed(rows, steps.withholding)
            self._produced += rows.count
            if rows.count:
                yield rows
            done += given.count
            if self._assembler.fetched or not self._spliced:
                self._report(done)

    def _without_listed(self, rows: Rows, withholding: Withholding | None) -> Rows:
        if withholding is None or not rows.count:
            return rows
        is_listed = withholding.among(rows)
        self._withheld += int(is_listed.sum())
        counted_by = self._destination.counted_by
        if counted_by and is_listed.any():
            values = withholding.destination.as_stored(rows.only(is_listed), counted_by.names)
            self._withheld_from.update(rows_by_values(values, counted_by))
        return rows.only(~is_listed)

    def _arranged(self, to: Destination, rows: Rows) -> Iterator[pa.RecordBatch]:
        for batch in to.arrange(rows.columns, rows.count):
            if to.counted_by:
                self._by_partition.update(rows_by_values(batch, to.counted_by))
            self._labeller.see(batch)
            yield batch

    def _report(self, rows: int) -> None:
        self._on_progress(rows, sum(self._fetched().values()))

    def _fetched(self) -> dict[tuple[str, str], int]:
        sizes = Counter(self._assembler.fetched)
        for name in self._assembler.unfetched:
            lookup = self._destination.spliced[name]
            spliced = self._spliced[name]
            sizes[lookup.address, lookup.column] += spliced.copied_bytes + spliced.decoded_bytes
        return dict(sizes)


def _beside(given: Rows, made: Rows, passing: frozenset[str]) -> Rows:
    """Puts the columns that have passed a transform by back beside those that it has made."""
    if not passing:
        return made
    columns = {name: given.columns[name] for name in passing}
    origins = {name: given.origins[name] for name in passing if name in given.origins}
    return Rows(columns | made.columns, given.count, origins=origins)


def rewritten(first: Sequence[Staged], copies: Sequence[Staged]) -> list[Staged]:
    """Returns the figures of the tasks that have first written a result, and the files of those that have copied it."""
    figures = [replace(task, fragments=[]) for task in first]
    files = [Staged(task.fragments, task.layout, 0, 0, {}, Counter(), {}) for task in copies]
    return [*figures, *files]


def require_rows(produced: int, written: int) -> None:
    if written != produced:
        raise TransientError(
            f"The query produced {produced} rows but {written} were written, so nothing "
            "was published. A query that is not deterministic can cause this when Spark repeats a task."
        )
