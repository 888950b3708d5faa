"""Runs a planned query on Spark for a mode: fetch, transform, write and check."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, functions

from lance_late_fetch.calling.transform import Transform, transform_inputs
from lance_late_fetch.catalyst import metrics
from lance_late_fetch.errors import JobError, brief
from lance_late_fetch.keeping.relations import Batches, Light, Relations
from lance_late_fetch.keeping.set_aside import set_aside
from lance_late_fetch.modes.staging import record_reads
from lance_late_fetch.reading.assemble import ROW, Lookup, Output, Rows
from lance_late_fetch.reading.keys import OLD, KeyScan
from lance_late_fetch.reading.listings import describe_files
from lance_late_fetch.reading.missing_keys import FilledNull
from lance_late_fetch.reading.source import Table
from lance_late_fetch.runner import Workspace
from lance_late_fetch.spark.execution import checks as checking
from lance_late_fetch.spark.execution import matching
from lance_late_fetch.spark.execution.buckets import answering_by_bucket, plan_a_copy
from lance_late_fetch.spark.execution.relations import SparkRelations
from lance_late_fetch.spark.execution.shuffle import POSITION, Placed, placed
from lance_late_fetch.spark.planning.filled_nulls import filled_nulls
from lance_late_fetch.spark.planning.open_columns import with_open_types
from lance_late_fetch.spark.planning.plan import Plan, plan_frame
from lance_late_fetch.spark.planning.reads import selections_of, with_doubts
from lance_late_fetch.spark.reporting.failures import diagnosed
from lance_late_fetch.spark.reporting.measure import FETCH_AND_WRITE, measure
from lance_late_fetch.spark.reporting.progress import Progress
from lance_late_fetch.spark.sources.inputs import Inputs
from lance_late_fetch.spark.tasks.shipping import Task
from lance_late_fetch.spark.tasks.workers import (
    DistinctTask,
    FunctionTask,
    RowsTask,
    WriteTask,
    answering,
    answers,
    collected,
    distinct_of,
    spread,
)
from lance_late_fetch.spec.calls import Called
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import PreparedJob
from lance_late_fetch.spec.measurements import Stage
from lance_late_fetch.spec.reads import Reads, Selection
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.values import counted
from lance_late_fetch.table.store import Store
from lance_late_fetch.takedowns.guard import TakedownGuard
from lance_late_fetch.writing.bucket_sort import BucketSort
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.merged_rows import MergedRows
from lance_late_fetch.writing.scratch import in_scratch, scratch_table, staged_table
from lance_late_fetch.writing.write_task import Staged, Steps, require_rows, rewritten

log = logging.getLogger(__name__)

_SAMPLE = "Try the transform"
_MERGE = "Merge with the old rows"

T = TypeVar("T")
R = TypeVar("R")


class SparkStaging:
    """Implements `modes.staging.Staging`, which says what each method does."""

    def __init__(
        self, job: PreparedJob, inputs: Inputs, workspace: Workspace, started: float, figures_path: str | None
    ) -> None:
        self.job = job
        self.target = workspace.target
        self.log = workspace.log
        self.statistics = workspace.statistics
        self.takedowns = TakedownGuard(self.log, self.spread)
        self.cleanup = ExitStack()
        self._inputs = inputs
        self._started = started
        self._figures_path = figures_path
        self._spark = inputs.frame.sparkSession
        self._plan = _planned(job, inputs, self.target)
        self.sources = {
            source.name: source.table for source in inputs.sources if source.name not in inputs.listings
        }
        self.schema = with_open_types(self._plan.schema, inputs, is_sql=job.query.job is None)
        self.may_splice = self._plan.may_splice
        self.transform = _transform_of(job, inputs, self.schema)
        self.is_ordered = self._plan.is_ordered
        self.called = Called()
        self.rows_filled_before = 0
        self.progress = Progress(self._spark, job.attempt.id, self._plan.scanned, self.target)
        self._secrets = tuple(
            {*self.target.secrets, *(s for source in inputs.sources for s in source.table.secrets)}
        )
        self.relations: Relations = SparkRelations(self._spark, self._secrets, self.cleanup)
        self._reads = list(self._plan.reads)
        self._other_rows: Placed | None = None
        self._staged: list[Staged] = []
        self._written: DataFrame | None = None

    @cached_property
    def _query_rows(self) -> Placed:
        """Runs the query on first use, so that a result which does not fit its target is refused before that."""
        return self.cleanup.enter_context(placed(self._plan, is_transformed=self.transform is not None))

    @property
    def _rows(self) -> Placed:
        return self._other_rows or self._query_rows

    def count(self) -> int | None:
        return self._rows.count

    def sample(self, rows: int, task: Callable[[Iterator[Rows]], R]) -> R:
        assert self.transform is not None
        inputs = {field.name for field in self.transform.inputs}
        outputs = tuple(each for each in self._plan.outputs if each.carried or each.field.name in inputs)
        first = self._rows.unplaced.limit(rows).repartition(1)
        self._spark.sparkContext.setJobDescription(_SAMPLE)
        found: list[R] = answers(first, RowsTask(outputs, task), self._secrets)
        # Spark starts no task for a result that it knows to be empty.
        return (found or self.spread(lambda _: task(iter(())), [], _SAMPLE))[0]

    def tasks_at_once(self) -> int:
        return self._rows.tasks_at_once

    def light(self) -> Light:
        plan = self._plan
        rows = self._rows.rows
        if plan.is_ordered and POSITION not in rows.columns:
            rows = rows.withColumn(POSITION, functions.monotonically_increasing_id())
        light = Light(rows, plan.outputs, plan.fetched_widths, (POSITION,) if plan.is_ordered else ())
        if self._other_rows or not (plan.holds_heavy_values or self._inputs.files):
            return light
        scratch = self.cleanup.enter_context(scratch_table(self.target, f"{self.job.attempt.id}-aside"))
        numbers = [name for name in rows.columns if name in {*plan.fetched_widths, ROW, POSITION}]
        aside = set_aside(self.relations, light, numbers, scratch)
        return replace(aside, rows=self.relations.placed(aside.rows, aside.widths)[0])

    def go_on_with(self, light: Light) -> None:
        rows = light.rows.orderBy(*light.order) if light.order else light.rows
        rows = _for_outputs(rows, light.outputs, *{ROW}.intersection(rows.columns))
        self._plan = self._plan.with_rows(rows, light.outputs, light.widths, is_ordered=bool(light.order))
        with diagnosed():
            self._other_rows = self.cleanup.enter_context(placed(self._plan))

    def write(self, destination: Destination, steps: Steps, *, may_splice: bool = False) -> list[Staged]:
        checks = self.job.target.checks
        if checks:
            checking.require_columns(checks, destination.schema.names)
        if destination.buckets is None:
            return self._write(self._rows, destination, steps, may_splice=may_splice)
        # A transform may change the key, and heavy values must not go through the shuffle.
        if steps.caller or self._plan.holds_heavy_values or self._plan.holds_unsized_values:
            return self._write_and_copy(destination, steps, may_splice=may_splice)
        light = self._plan.light
        return self._write(Placed(light, light), destination, steps, may_splice=may_splice)

    def _write_and_copy(self, destination: Destination, steps: Steps, *, may_splice: bool) -> list[Staged]:
        """Writes the result to a scratch table, and copies it from there into the target's buckets."""
        with scratch_table(self.target, f"{self.job.attempt.id}-unsorted") as scratch:
            unsorted = in_scratch(destination, scratch)
            first = self._write(self._rows, unsorted, steps, may_splice=may_splice)
            copies: list[Staged] = []
            if not any(each.called.error for each in first):
                log.info("Sorting the rows into %s.", destination.buckets)
                copies = self._copy(staged_table(scratch, unsorted, first), destination)
        self._staged = rewritten(first, copies)
        return self._staged

    def _copy(self, staged: Table, destination: Destination) -> list[Staged]:
        plan = plan_a_copy(self._spark, staged)
        task = MergedRows.copying(plan.outputs, destination, may_splice=self.may_splice)
        return self._write_rows(plan.light, task, "Sort into buckets")

    def _write_rows(
        self, rows: DataFrame, task: MergedRows, description: str, last_if_null: str | None = None
    ) -> list[Staged]:
        self._spark.sparkContext.setJobDescription(description)
        sort = BucketSort(task.outputs, task.destination, last_if_null)
        with diagnosed():
            return collected(self._answering(rows, sort, FunctionTask(task)))

    def _answering(self, rows: DataFrame, sort: BucketSort, task: Task) -> DataFrame:
        if sort.destination.buckets is None:
            return answering(rows, task, self._secrets)
        return self.cleanup.enter_context(answering_by_bucket(rows, sort, task, self._secrets))

    def _write(
        self, rows: Placed, destination: Destination, steps: Steps, *, may_splice: bool
    ) -> list[Staged]:
        unfetched: tuple[str, ...] = ()
        if may_splice:
            destination, unfetched = self._with_splices(destination, steps)
        progress = self.progress
        if rows.count is not None:
            given = "That leaves" if self._other_rows else "The query gives"
            log.info(
                "%s %s%s. Fetching and writing them.",
                given,
                counted(rows.count, "row"),
                " to write" * bool(self._other_rows),
            )
        self._spark.sparkContext.setJobDescription(FETCH_AND_WRITE)
        task = WriteTask(
            self._plan.outputs, destination, steps, progress.record_write, progress.of_tasks, unfetched
        )
        frame = self._answering(rows.rows, BucketSort(self._plan.outputs, destination), task)
        with progress.writing(rows.count):
            self._staged = collected(frame)
            self._written = frame
        if rows.count is not None and not any(each.called.error for each in self._staged):
            require_rows(rows.count, sum(each.rows_received for each in self._staged))
        return self._staged

    def _with_splices(self, destination: Destination, steps: Steps) -> tuple[Destination, tuple[str, ...]]:
        """Also returns the spliced columns that need not be fetched for a transform."""
        passing = handed_on = frozenset(output.field.name for output in self._plan.outputs)
        if steps.caller:
            passing = steps.passing
            handed_on = passing or steps.untouched
        keys = destination.inspected_columns
        if steps.withholding:
            keys.update(steps.withholding.listed.columns)
        stored = {
            name: field
            for name, field in zip(destination.filled_by, destination.schema, strict=True)
            if name and field.name not in keys
        }
        self._plan, spliced = self._plan.with_splices(stored, destination.file_version, handed_on)
        for line in self._plan.explanation.splice_lines():
            log.info("%s", line)
        return replace(destination, spliced=spliced), tuple(passing.intersection(spliced))

    def check(self, staged: Table, rows: int) -> None:
        checks = self.job.target.checks
        stand_ins = self._inputs.stand_ins
        fanout = None
        assert checks is not None
        if checks.max_fanout is not None:
            fanout = checking.measure_fanout(self._query_rows.unplaced, next(iter(stand_ins.values())))
        with diagnosed():
            self._reads += checking.run_checks(self._spark, checks, staged, rows, stand_ins, fanout)

    def failures(self, staged: Table, checks: Checks) -> list[str]:
        with diagnosed():
            return checking.failures_in(self._spark, checks, staged)

    def over_rows(
        self, columns: Sequence[str], task: Callable[[Iterator[Rows]], R], description: str
    ) -> list[R]:
        outputs = tuple(output for output in self._plan.outputs if output.field.name in columns)
        self._spark.sparkContext.setJobDescription(description)
        with diagnosed():
            return answers(_for_outputs(self._plan.light, outputs), RowsTask(outputs, task), self._secrets)

    def by_fragment(self, task: Callable[[Batches], R]) -> list[R]:
        return self.relations.by_fragment(self._plan.light, task, "Find the rows to delete")

    def match(self, new: KeyScan, old: Sequence[KeyScan], task: Callable[[Batches], R]) -> list[R]:
        return self.relations.answers(
            matching.by_fragment(matching.matches(self._spark, new, old)), task, "Match the keys"
        )

    def merge(self, new: KeyScan, old: KeyScan, task: Callable[[Batches], R]) -> list[R]:
        return self.relations.answers(matching.first_matches(self._spark, new, old), task, _MERGE)

    def write_merged(self, new: KeyScan, old: KeyScan, task: MergedRows) -> list[Staged]:
        rows = matching.first_matches(self._spark, new, old)
        return self._write_rows(rows, task, _MERGE, OLD if task.keeps_row_ids else None)

    def count_keys(self, scans: Mapping[str, Sequence[KeyScan]], condition: str) -> int:
        self._spark.sparkContext.setJobDescription("Count the keys")
        with diagnosed():
            return matching.count_keys(self._spark, scans, condition)

    def distinct(self, columns: pa.Schema, limit: int) -> pa.Table:
        outputs = tuple(output for output in self._plan.outputs if output.field.name in columns.names)
        rows = _for_outputs(self._rows.unplaced, outputs)
        self._spark.sparkContext.setJobDescription("Find the partitions")
        if all(output.carried for output in outputs):
            rows = rows.distinct().limit(limit)
        return distinct_of(
            [columns.empty_table(), *answers(rows, DistinctTask(outputs, columns, limit), self._secrets)]
        )

    def spread(
        self,
        function: Callable[[Sequence[T]], R],
        items: Sequence[T],
        description: str = "Look through the target",
    ) -> list[R]:
        self._spark.sparkContext.setJobDescription(description)
        with diagnosed():
            return spread(self._spark, self._secrets, function, items)

    def filled_nulls(self, *, only_everywhere: bool) -> list[FilledNull]:
        return filled_nulls(self._inputs, is_sql=self.job.query.job is None, only_everywhere=only_everywhere)

    def selections(self) -> dict[str, list[Selection]]:
        return {
            name: [self._counted(name, each) for each in self._selections_of(name)] for name in self.sources
        }

    def _selections_of(self, source: str) -> list[Selection]:
        return selections_of(source, self.job.query, self._inputs, self._reads, self.target)

    def _counted(self, source: str, selection: Selection) -> Selection:
        counts = self._plan.scanned.matched_and_hidden(source, selection.filters)
        if counts is None:
            return selection
        matched, _ = counts
        return replace(selection, rows=matched)

    def may_have_hidden_rows(self, source: str) -> bool:
        for selection in self._selections_of(source):
            _, hidden = self._plan.scanned.matched_and_hidden(source, selection.filters) or (None, None)
            if hidden != 0:
                return True
        return False

    def reads(self) -> Reads:
        return with_doubts(record_reads(self), self.job.query, self._inputs)

    def require_same_inputs(self) -> None:
        self._inputs.require_same_files()

    def receipt(self) -> Receipt:
        draft = self.job.draft_receipt()
        staged = self._staged
        stages = self.measure()
        files = {
            name: describe_files(draft.sources[name], listing) | dict(self._inputs.file_notes.get(name, {}))
            for name, listing in self._inputs.listings.items()
        }
        explanation = self._plan.explanation
        own = self.sources.get(name := self.job.query.target_as or "")
        return replace(
            draft,
            sources=draft.sources
            | files
            | ({name: own.pin.to_json()} if own and own.store == self.target else {}),
            rows=sum(task.rows_produced for task in staged),
            rows_withheld=sum(task.rows_withheld for task in staged),
            rows_transformed=self.called.rows,
            rows_failed=self.called.failed_rows,
            late_columns=explanation.late_columns,
            shuffled_columns=explanation.shuffled_columns,
            late_bytes=sum(
                task.fetched.get(key, 0)
                for key, label in self._plan.fetched_columns.items()
                for task in staged
                if label in explanation.late_columns
            ),
            shuffle_bytes=sum(stage.shuffle_bytes for stage in stages),
            fetched_bytes=sum(task.fetched_bytes for task in staged),
            spliced_bytes=sum(each.copied_bytes for task in staged for each in task.spliced.values()),
            written_bytes=sum(task.written_bytes for task in staged),
            spilled_bytes=sum(stage.spilled_bytes for stage in stages),
            seconds=round(time.monotonic() - self._started, 3),
        )

    def measure(self) -> list[Stage]:
        """Returns Spark's figures so far, and leaves them for the report. It never raises."""
        stages = []
        attempt = self.job.attempt
        try:
            stages = metrics.stages(self._spark, attempt.id)
            if self._figures_path:
                figures = measure(self._inputs, self._plan, stages, self._written, self._staged, self.target)
                figures = replace(figures, failed_rows=self.called.examples)
                self.target.write_json(self._figures_path, asdict(figures))
        except Exception as error:  # noqa: BLE001  No figure may change how the run ends.
            log.warning("The report lacks this run's figures: %s", brief(error).splitlines()[0])
        return stages


@contextmanager
def staging(
    job: PreparedJob, inputs: Inputs, workspace: Workspace, started: float, figures_path: str | None
) -> Iterator[SparkStaging]:
    """Plans the query, and logs its progress while a mode uses it."""
    stage = SparkStaging(job, inputs, workspace, started, figures_path)
    with (
        metrics.in_job_group(inputs.frame.sparkSession, job.attempt.id),
        stage.progress.logged(),
        stage.cleanup,
    ):
        try:
            yield stage
        except Exception:
            stage.measure()
            raise


def _for_outputs(light: DataFrame, outputs: Sequence[Output], *more: str) -> DataFrame:
    """Returns the light columns that some outputs are made from."""
    carried = {output.carried for output in outputs if output.carried}
    addresses = {lookup.address for output in outputs for lookup in output.lookups}
    return light.select(*sorted({*carried, *addresses, *more}))


def _transform_of(job: PreparedJob, inputs: Inputs, result: pa.Schema) -> Transform | None:
    query = job.query
    if query.transform is None:
        return None
    first = next(iter(inputs.stand_ins.values()), None)
    key = Lookup(first.table, first.key_column, ROW) if first and first.key_column else None
    owner = f"{job.attempt.task_key}-{job.attempt.started_at}"
    return Transform(
        query.transform, tuple(transform_inputs(query, result)), owner, query.transform_arguments, key=key
    )


def _planned(job: PreparedJob, inputs: Inputs, target: Store) -> Plan:
    query = job.query
    checks = job.target.checks
    first = next(iter(inputs.stand_ins.values()), None)
    counts_fanout = checks is not None and checks.max_fanout is not None
    if counts_fanout and first is None:
        raise JobError("max_fanout counts rows per row of the first Lance source, and this job has none.")
    rows_of = first if query.transform or counts_fanout else None
    hashes_in = None if query.is_withheld else target  # what a takedown or a delete has read leaves no trace
    plan = plan_frame(
        inputs.frame, inputs.stand_ins, query.require_late, query.trust_indexes, rows_of, hashes_in
    )
    if counts_fanout and first is not None and ROW not in plan.light.columns:
        raise JobError(
            f"max_fanout follows the rows of {first.name}. Keep one of its columns in the result, as it is."
        )
    if query.is_withheld:
        plan = replace(plan, explanation=plan.explanation.without_values())
    for line in plan.explanation.lines():
        log.info("%s", line)
    return plan
