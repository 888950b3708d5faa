"""Says every few seconds how far a run is."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from pyspark.sql import SparkSession

from lance_late_fetch.catalyst import metrics
from lance_late_fetch.catalyst.metrics import RunningStage
from lance_late_fetch.spark.reporting.measure import BEFORE_THE_WRITE, FETCH_AND_WRITE
from lance_late_fetch.spark.tasks.task_counters import TaskCounters
from lance_late_fetch.spec.values import counted, size_text
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.task_progress import TaskProgress

log = logging.getLogger(__name__)

SECONDS_APART = 10.0


class Progress:
    def __init__(self, spark: SparkSession, attempt_id: str, scans: TaskCounters, target: Store) -> None:
        self._spark = spark
        self._attempt_id = attempt_id
        self._scans = scans
        self.of_tasks = TaskProgress(target, attempt_id, SECONDS_APART / 2)
        self._writes = TaskCounters(spark)
        self.record_write = self._writes.recorder("write", 0)
        self._written: dict[int, tuple[int, int]] = {}
        self._is_writing = False
        self._rows_to_write: int | None = None

    @contextmanager
    def logged(self) -> Iterator[None]:
        stopped = threading.Event()

        def report() -> None:
            while not stopped.wait(SECONDS_APART):
                with suppress(
                    Exception
                ):  # a report must not disturb the job, which sees real failures itself
                    for stage in metrics.running_stages(self._spark, self._attempt_id):
                        line = self._line(stage)
                        if line:
                            log.info("%s", line)

        thread = threading.Thread(target=report, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    @contextmanager
    def writing(self, rows: int | None) -> Iterator[None]:
        self._is_writing = True
        self._rows_to_write = rows
        try:
            yield
        finally:
            self._is_writing = False

    def _line(self, stage: RunningStage) -> str | None:
        name = stage.name
        rows = 0
        size = 0
        if self._is_writing:
            rows, size = self._written_so_far()
        # Spark's job for the write also runs the stages before it. The write has begun once one of its tasks reports.
        if name == FETCH_AND_WRITE and not self._written:
            if stage.seconds < SECONDS_APART:
                return None
            name = BEFORE_THE_WRITE
        share = stage.done / stage.tasks
        work: str | None
        if name == FETCH_AND_WRITE and (rows or self._rows_to_write):
            work = self._write_text(rows, size)
            if rows and self._rows_to_write:
                share = rows / self._rows_to_write
        else:
            work = self._scan_text()
        parts = [work, f"{stage.done} of {stage.tasks} tasks done", self._outlook(stage.seconds, share)]
        return f"{name}: {'; '.join(filter(None, parts))}."

    def _write_text(self, rows: int, size: int) -> str:
        total = self._rows_to_write
        if not rows:
            return f"{counted(total or 0, 'row')} to write"
        if total:
            return f"{rows:,} of {counted(total, 'row')}, {size_text(size)} fetched"
        return f"{counted(rows, 'row')}, {size_text(size)} fetched"

    def _scan_text(self) -> str | None:
        rows, size = self._scans.total()
        if not rows:
            return None
        return f"{counted(rows, 'row')} scanned, {size_text(size)}"

    def _outlook(self, seconds: float, share_done: float) -> str | None:
        if not metrics.has_executors(self._spark):
            return "waiting for an executor"
        if not 0 < share_done < 1:
            return None
        left = timedelta(seconds=round(seconds * (1 - share_done) / share_done))
        return f"about {left} left in this stage"

    def _written_so_far(self) -> tuple[int, int]:
        """Returns the rows that the write's tasks have done, and the bytes that they have fetched."""
        finished = {task: counts for (_, task), counts in self._writes.by_task().items()}
        for task, counts in (self.of_tasks.read() | finished).items():
            self._written[task] = max(counts, self._written.get(task, counts))
        total_rows = sum(rows for rows, _ in self._written.values())
        total_size = sum(size for _, size in self._written.values())
        return total_rows, total_size
