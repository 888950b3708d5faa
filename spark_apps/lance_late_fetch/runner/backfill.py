"""Runs a backfill: each partition is a run of its own, and one driver runs them all in order."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial

from lance_late_fetch.commit.order import take_place
from lance_late_fetch.errors import JobError, LateFetchError, NoWordFromDriver, Superseded, TransientError
from lance_late_fetch.freshness.failed_tries import failed_tries, forget_failures, noting_failure
from lance_late_fetch.freshness.for_a_job import Verdict
from lance_late_fetch.reading.listings import FilesHash, hasher_without_spark
from lance_late_fetch.reading.partition import partition_in
from lance_late_fetch.runner.procedure import OpenStaging, Workspace
from lance_late_fetch.runner.single import SingleRun
from lance_late_fetch.spec.backfilled import Backfilled, Skip
from lance_late_fetch.spec.job import Job, PreparedJob
from lance_late_fetch.spec.modes import Backfill
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.values import PartitionText, counted, partition_label, partition_text
from lance_late_fetch.table import layout

log = logging.getLogger(__name__)

#: A partition's position → why it was left alone.
_Skips = dict[int, Skip]
_TIMES_AVERAGED = 20


class BackfillRun:
    """Implements Procedure. Its plan has the first partition that may need to run, and the skips before that."""

    def __init__(self, job: Job, workspace: Workspace) -> None:
        assert isinstance(job.target.mode, Backfill)
        self._job = job
        self._mode = job.target.mode
        self._workspace = workspace
        self._runs = job.runs
        self._skips_path = layout.skipped(job.attempt.id)

    def prepare(self) -> PreparedJob:
        skips: _Skips = {}
        pending = self._pending(0, skips, hasher_without_spark(self._workspace.credentials))
        start = next((at for at, _ in pending if not self._is_superseded(at, skips)), len(self._runs))
        self._workspace.freshness.checks.save()
        plan = {"start": start, "skipped": _skips_to_json(skips)}
        if start == len(self._runs):
            log.info("No partition needs to run, so Spark is not started.")
            return PreparedJob(self._job, plan=plan, needs_driver=False)
        return PreparedJob(self._job, take_place(self._workspace.log, self._job.attempt), plan)

    def is_finished(self) -> bool:
        return all(map(self._receipt_of, self._runs))

    def drive(self, prepared: PreparedJob, open_staging: OpenStaging, files_hash: FilesHash) -> None:
        """A partition is looked at only when its turn comes, because it may read those before it."""
        for column in self._mode.unused_columns(self._job.query):
            log.warning(
                "The query does not use :%s, outside quotes, so each value gets the same rows.", column
            )
        skips: _Skips = {}
        seconds: list[float] = []
        for at, reason in self._pending(prepared.plan["start"], skips, files_hash):
            if reason:
                log.info("Running %s, because %s.", self._label(at), reason)
            started = time.monotonic()
            with _briefly() if seconds else contextlib.nullcontext():
                receipt = self._publish(at, open_staging)
            if receipt is None:
                skips[at] = Skip.SUPERSEDED
            else:
                seconds.append(time.monotonic() - started)
                self._log_progress(at, receipt, seconds)
        if self._mode.skip_unchanged:
            self._workspace.freshness.checks.save()
        self._workspace.target.write_json(self._skips_path, _skips_to_json(skips))

    def outcome(self, prepared: PreparedJob) -> Backfilled:
        target = self._workspace.target
        by_driver = None
        if prepared.needs_driver:
            by_driver = target.read_json(self._skips_path)
        skips = _skips_from_json({**prepared.plan["skipped"], **(by_driver or {})})
        receipts = list(map(self._receipt_of, self._runs))
        unpublished = [at for at, receipt in enumerate(receipts) if receipt is None]
        for at in unpublished:
            if at not in skips:
                raise NoWordFromDriver(f"Spark's driver has ended, but {self._label(at)} is not published.")
        current = [at for at in unpublished if skips[at] in (Skip.UNCHANGED, Skip.EDITED)]
        forget_failures(target, map(self._text, current))
        return Backfilled(
            target.uri,
            receipts=list(filter(None, receipts)),
            skipped=[(self._text(at), skips[at]) for at in unpublished],
            before_a_clear=list(filter(None, map(self._own_receipt, unpublished))),
            total_rows=self._total_rows(),
        )

    def so_far(self) -> Backfilled:
        """Reads from the target how far a try has come that has failed."""
        receipts = list(map(self._receipt_of, self._runs))
        unpublished = [at for at, receipt in enumerate(receipts) if receipt is None]
        last_published = max((at for at, receipt in enumerate(receipts) if receipt), default=-1)
        stop = self._noted_failure()
        if stop is None and (self._workspace.log.history is None or not self._mode.skip_unchanged):
            stop = next((at for at in unpublished if at > last_published), None)
        reached = last_published
        failed = None
        if stop is not None:
            reached = stop
            failed = self._text(stop)
        return Backfilled(
            self._workspace.target.uri,
            receipts=list(filter(None, receipts)),
            skipped=[(self._text(at), None) for at in unpublished if at < reached],
            total_rows=self._total_rows(),
            failed=failed,
            not_reached=self._left_after(reached),
        )

    def _noted_failure(self) -> int | None:
        """A driver that is killed, or that has no table yet, notes none."""
        positions = {run.attempt.run_key: at for at, run in enumerate(self._runs)}
        for failed in failed_tries(self._workspace.log):
            if failed.run_key in positions and failed.run.try_number == self._job.attempt.try_number:
                return positions[failed.run_key]
        return None

    def _left_after(self, position: int) -> list[PartitionText]:
        later = range(position + 1, len(self._runs))
        return [self._text(at) for at in later if not self._receipt_of(self._runs[at])]

    def _total_rows(self) -> int | None:
        history = self._workspace.log.history
        if history is None:
            return None
        with self._workspace.target.access("read"):
            return history.head.count_rows()

    def _publish(self, at: int, open_staging: OpenStaging) -> Receipt | None:
        """Returns None if a later run has published the partition."""
        run = SingleRun(self._runs[at], self._workspace)
        try:
            with noting_failure(self._runs[at], self._workspace.log, partial(self._left_after, at)):
                prepared = run.prepare()
                assert prepared is not None
                return run.publish(prepared, open_staging)
        except Superseded as error:
            log.info("Skipped %s. %s", self._label(at), str(error).partition(" Nothing was changed.")[0])
            return None
        except LateFetchError as error:
            kind = TransientError if error.retryable else JobError
            cause, gap, details = str(error).partition("\n")
            stop = "The backfill stopped there, and the partitions before it stay."
            raise kind(f"{self._label(at)}: {cause} {stop}{gap}{details}") from error

    def _pending(self, start: int, skips: _Skips, files_hash: FilesHash) -> Iterator[tuple[int, str | None]]:
        """Yields the partitions that need to run, with the reason if one has run before. It notes those it skips."""
        for at in range(start, len(self._runs)):
            if self._receipt_of(self._runs[at]):
                continue
            verdict = Verdict()
            if self._mode.skip_unchanged:
                freshness = self._workspace.freshness
                verdict = freshness.judge(self._runs[at], freshness.check(self._text(at)), files_hash)
            if verdict.skip:
                skips[at] = verdict.skip
            else:
                yield at, verdict.reason_to_run

    def _is_superseded(self, at: int, skips: _Skips) -> bool:
        run = self._runs[at]
        # Under the backfill's own id, so that it can give the ticket back.
        run = replace(run, attempt=replace(run.attempt, id=self._job.attempt.id))
        try:
            SingleRun(run, self._workspace).prepare()
        except Superseded:
            skips[at] = Skip.SUPERSEDED
        return at in skips

    def _receipt_of(self, run: Job) -> Receipt | None:
        return self._workspace.log.receipt_of(run.attempt.run_key)

    def _own_receipt(self, at: int) -> Receipt | None:
        """Returns a partition's receipt if this very task has published it."""
        task = self._job.attempt.run
        if "dag_id" not in task:
            return None
        partition = self._text(at)
        for name, publication in self._workspace.freshness.checks.publishers(list(partition)).of(partition):
            if publication.run != task:
                return None
            return self._workspace.log.receipt_of(name.run_key or "")
        return None

    def _text(self, at: int) -> PartitionText:
        """Returns a partition as its receipt would have it."""
        given = self._mode.partitions[at]
        history = self._workspace.log.history
        typed = history and partition_in(history.head.schema, given)
        if typed:
            return typed.text
        return {column: partition_text(value) for column, value in given.items()}

    def _label(self, at: int) -> str:
        return partition_label(self._text(at))

    def _log_progress(self, at: int, receipt: Receipt, seconds: list[float]) -> None:
        # The first takes much longer, because the JVM is cold.
        recent = seconds[1:][-_TIMES_AVERAGED:] or seconds
        left = timedelta(seconds=round((len(self._runs) - at - 1) * sum(recent) / len(recent)))
        replaced = ""
        if receipt.rows_removed:
            replaced = f", in place of {receipt.rows_removed:,}"
        about = "at most about" if self._mode.skip_unchanged else "about"
        done = f"{at + 1} of {len(self._runs)} done; {about} {left} left"
        log.info("Published %s with %s%s. %s.", self._label(at), counted(receipt.rows, "row"), replaced, done)


def _skips_to_json(skips: _Skips) -> dict[str, str]:
    return {str(at): why.value for at, why in skips.items()}


def _skips_from_json(data: Mapping[str, str]) -> _Skips:
    return {int(at): Skip(why) for at, why in data.items()}


@contextlib.contextmanager
def _briefly() -> Iterator[None]:
    """Leaves out of the log the lines that each partition would repeat."""
    names = ("spark.execution", "modes.rows")
    loggers = [logging.getLogger(f"lance_late_fetch.{name}") for name in names]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for logger in loggers:
            logger.setLevel(logging.NOTSET)
