"""What every kind of run does between its plan and its commit: fetch, transform, write and check."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa
from pyspark.sql import DataFrame

from lance_late_fetch.arrow.types import walk
from lance_late_fetch.catalyst import metrics
from lance_late_fetch.errors import JobError, brief
from lance_late_fetch.modes.replace import require_rows
from lance_late_fetch.reading.assemble import ROW
from lance_late_fetch.reading.source import Table
from lance_late_fetch.spark import checks as checking
from lance_late_fetch.spark.failures import diagnosed
from lance_late_fetch.spark.inputs import Inputs
from lance_late_fetch.spark.measure import FETCH_AND_WRITE, measure
from lance_late_fetch.spark.plan import Plan, plan_frame
from lance_late_fetch.spark.progress import Progress
from lance_late_fetch.spark.shuffle import Placed, placed
from lance_late_fetch.spark.workers import SampleTask, WriteTask, answering, answers, collected
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Attempt
from lance_late_fetch.spec.measurements import Measurements, Stage
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.table import Location
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.fragments import Staged
from lance_late_fetch.writing.transform import Rows, Shape, Transform

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 32


@dataclass(frozen=True)
class Work:
    """A run, whatever made its DataFrame."""

    inputs: Inputs
    target: Location
    attempt: Attempt
    query_hash: str
    secrets: tuple[str, ...]
    require_late: Sequence[str] = ()
    transform: str | None = None
    checks: Checks | None = None
    started: float = field(default_factory=time.monotonic)
    #: Gets the run's figures before its commit, or when it fails.
    on_measured: Callable[[Measurements], None] | None = None


@dataclass
class Staging:
    work: Work
    plan: Plan
    transform: Transform | None
    cleanup: ExitStack
    progress: Progress
    staged: list[Staged] = field(default_factory=list)
    _written: DataFrame | None = None

    @cached_property
    def rows(self) -> Placed:
        """Runs the query on first use, so that a result which does not fit its target is refused before."""
        return self.cleanup.enter_context(placed(self.plan, is_transformed=self.transform is not None))

    def shape(self) -> Shape:
        """What the transform returns. It is tried on a worker, since the driver may lack its libraries."""
        assert self.transform is not None
        sample = self.rows.unplaced.limit(_SAMPLED_ROWS).repartition(1)
        spark, task = sample.sparkSession, SampleTask(self.plan.outputs, self.transform, self.work.secrets)
        spark.sparkContext.setJobDescription("Try the transform")
        # Spark starts no task for a result that it knows to be empty.
        shapes: list[Shape] = answers(sample, task) or answers(spark.range(0, 1, 1, 1), lambda _: task([]))
        return shapes[0]

    def write(self, destination: Destination, transform: Callable[[Rows], Rows] | None) -> None:
        if self.work.checks:
            checking.require_columns(self.work.checks, destination.schema.names)
        rows = self.rows.rows
        if self.rows.count is not None:
            log.info("The query gives %s rows. Fetching and writing them.", f"{self.rows.count:,}")
        rows.sparkSession.sparkContext.setJobDescription(FETCH_AND_WRITE)
        progress = self.progress
        frame = answering(
            rows,
            WriteTask(
                self.plan.outputs,
                destination,
                self.work.secrets,
                transform,
                progress.record_write,
                progress.beacon,
            ),
        )
        with progress.writing(self.rows.count):
            self.staged, self._written = collected(frame), frame
        if self.rows.count is not None:
            require_rows(self.rows.count, sum(task.rows_received for task in self.staged))

    def check(self, checks: Checks, staged: Table) -> None:
        stand_ins, fanout = self.work.inputs.stand_ins, None
        if checks.max_fanout is not None:
            fanout = checking.measure_fanout(self.rows.unplaced, next(iter(stand_ins.values())))
        with diagnosed():
            checking.run_checks(self.plan.light.sparkSession, checks, staged, stand_ins, fanout)

    def receipt(self) -> Receipt:
        """Hands the report's figures on too."""
        work, staged = self.work, self.staged
        stages = metrics.stages(self.plan.light.sparkSession, work.attempt.id)
        self.hand_on_measurements(stages)
        rows = sum(task.rows_produced for task in staged)
        return replace(
            work.attempt.receipt(work.target.uri, rows, work.inputs.described, work.query_hash),
            late_columns=self.plan.explanation.late_columns,
            shuffle_bytes=sum(stage.shuffle_bytes for stage in stages),
            fetched_bytes=sum(task.fetched_bytes for task in staged),
            written_bytes=sum(task.written_bytes for task in staged),
            spilled_bytes=sum(stage.spilled_bytes for stage in stages),
            seconds=round(time.monotonic() - work.started, 3),
        )

    def hand_on_measurements(self, stages: list[Stage] | None = None) -> None:
        work = self.work
        if work.on_measured is None:
            return
        try:
            stages = stages or metrics.stages(self.plan.light.sparkSession, work.attempt.id)
            work.on_measured(measure(work.inputs, self.plan, stages, self._written, self.staged, work.target))
        except Exception as error:  # noqa: BLE001  Nothing about a report may change how the run ends.
            log.warning("The report lacks this run's figures: %s", brief(error).splitlines()[0])


@contextmanager
def staging(work: Work) -> Iterator[Staging]:
    inputs, first = work.inputs, next(iter(work.inputs.stand_ins.values()), None)
    counts_fanout = work.checks is not None and work.checks.max_fanout is not None
    if counts_fanout and first is None:
        raise JobError("max_fanout counts rows per row of the first Lance source, and this job has none.")
    plan = plan_frame(
        inputs.frame, inputs.stand_ins, work.require_late, first if work.transform or counts_fanout else None
    )
    if counts_fanout and first is not None and ROW not in plan.light.columns:
        raise JobError(
            f"max_fanout follows the rows of {first.name}. Keep one of its columns in the result, as it is."
        )
    for line in plan.explanation.lines():
        log.info("%s", line)
    spark = plan.light.sparkSession
    transform = Transform(work.transform, plan.fields) if work.transform else None
    progress = Progress(spark, work.attempt.id, plan.scanned, work.target)
    with metrics.in_job_group(spark, work.attempt.id), progress.logged(), ExitStack() as cleanup:
        stage = Staging(work, plan, transform, cleanup, progress)
        try:
            yield stage
        except Exception:
            stage.hand_on_measurements()
            raise


def with_known_types(shape: Shape, stored: pa.Schema | None, transform: str) -> tuple[pa.Field, ...]:
    """A column that is null throughout the sample takes its type from the target."""
    fields = []
    for made in shape.fields:
        is_unknown = made.name not in shape.untouched and any(pa.types.is_null(f.type) for f in walk(made))
        if is_unknown and (stored is None or made.name not in stored.names):
            raise JobError(
                f"Transform {transform} gave no value for column {made.name!r} in a sample, so its type is "
                "unknown. Give the function or class an `output_schema`."
            )
        fields.append(stored.field(made.name) if is_unknown and stored is not None else made)
    return tuple(fields)
