"""Runs a backfill: each partition is a run of its own, and one driver runs them all in order."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import timedelta

from lance_late_fetch.commit.order import leaving_no_trace_if_refused, take_place
from lance_late_fetch.errors import JobError, LateFetchError, Superseded, TransientError
from lance_late_fetch.freshness.failed_tries import forget_failures
from lance_late_fetch.freshness.for_a_job import JobFreshness
from lance_late_fetch.reading.listings import FilesHash, hasher_without_spark
from lance_late_fetch.reading.partition import partition_in
from lance_late_fetch.runner.once import Launcher, prepare, require_table_name, run_once
from lance_late_fetch.runner.size import with_size
from lance_late_fetch.spec.backfill import Backfill, Backfilled, Skip, skips_from_json
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.values import PartitionText, PartitionValue, partition_label, partition_text
from lance_late_fetch.table import layout

log = logging.getLogger(__name__)


def run_backfill(backfill: Backfill, credentials: Credentials, launcher: Launcher) -> Backfilled:
    """Launches a driver unless no partition needs one, and reads from the target what has been published."""
    target = BackfillTarget(backfill, credentials, hasher_without_spark(credentials))
    store = target.log.store
    with leaving_no_trace_if_refused(store, backfill.attempt):
        backfill = target.prepared()
        skipped = dict(backfill.skipped)
        if backfill.start == len(backfill.partitions):
            log.info("No partition needs to run, so Spark is not started.")
        else:
            try:
                launcher.launch(with_size(backfill, credentials, target.log), credentials)
            finally:
                skipped |= skips_from_json(store.take_json(layout.skipped(backfill.attempt.run_key)) or {})
            target.freshness.refresh()
    return target.outcome(skipped)


def run_partitions(
    backfill: Backfill, credentials: Credentials, launcher: Launcher, files_hash: FilesHash
) -> None:
    """The driver's side. A partition is looked at only when its turn comes, because it may read those before it."""
    target, skipped = BackfillTarget(backfill, credentials, files_hash), dict[int, Skip]()
    total, seconds = len(backfill.partitions), list[float]()
    for column in backfill.unused_columns:
        log.warning("The query does not use :%s, outside quotes, so each value gets the same rows.", column)
    for at, why in target.pending(skipped):
        label, started = partition_label(target.text(at)), time.monotonic()
        if why:
            log.info("Running %s, because %s.", label, why)
        try:
            with _briefly() if seconds else contextlib.nullcontext():
                receipt = run_once(backfill.job_for(backfill.partitions[at]), credentials, launcher)
        except Superseded as error:
            log.info("Skipped %s. %s", label, str(error).partition(" Nothing was changed.")[0])
            skipped[at] = Skip.SUPERSEDED
        except LateFetchError as error:
            kind = TransientError if error.retryable else JobError
            raise kind(
                f"The backfill stopped at {label}, and the partitions before it stay. {error}"
            ) from error
        else:
            seconds.append(time.monotonic() - started)
            # The first takes much longer, because the JVM is cold.
            recent = seconds[1:][-20:] or seconds
            replaced = f", in place of {receipt.rows_removed:,}" if receipt and receipt.rows_removed else ""
            left = timedelta(seconds=round((total - at - 1) * sum(recent) / len(recent)))
            log.info(
                "Published %s with %s rows%s. %s of %s done; %s %s left.",
                *(label, f"{receipt.rows if receipt else 0:,}", replaced, at + 1, total),
                *("at most about" if backfill.skip_unchanged else "about", left),
            )
        if backfill.skip_unchanged:
            target.freshness.refresh()
    target.freshness.save()
    target.log.store.write_json(
        layout.skipped(backfill.attempt.run_key), {str(at): why for at, why in skipped.items()}
    )


class BackfillTarget:
    """Answers questions about a backfill's partitions, which it knows by their positions."""

    def __init__(self, backfill: Backfill, credentials: Credentials, files_hash: FilesHash) -> None:
        self._backfill, self._credentials, self._files_hash = backfill, credentials, files_hash
        self.freshness = JobFreshness(backfill, credentials, list(next(iter(backfill.partitions), ())))
        self.log = self.freshness.log

    def prepared(self) -> Backfill:
        """Finds the first partition that needs a driver. If there is one, the backfill takes its place in the order."""
        require_table_name(self.log)
        backfill, skipped = self._backfill, dict[int, Skip]()
        needed = (at for at, _ in self.pending(skipped) if not self.is_superseded(at, skipped))
        if (first := next(needed, len(backfill.partitions))) < len(backfill.partitions):
            backfill = replace(backfill, attempt=take_place(self.log.store, backfill.attempt))
        self.freshness.save()
        return replace(backfill, start=first, skipped=skipped)

    def outcome(self, skipped: Mapping[int, Skip]) -> Backfilled:
        """Raises unless each partition is published or skipped."""
        receipts = [self.log.receipt_of(run.attempt.run_key) for run in self._backfill.runs]
        for at, receipt in enumerate(receipts):
            if receipt is None and at not in skipped:
                raise TransientError(
                    f"Spark's driver has ended, but {partition_label(self.text(at))} is not published."
                )
        left_alone = [(at, why) for at, why in sorted(skipped.items()) if receipts[at] is None]
        before_a_clear = list(filter(None, (self.own_receipt(at) for at, _ in left_alone)))
        self.freshness.save()
        forget_failures(
            self.log.store, (self.text(at) for at, why in left_alone if why is not Skip.SUPERSEDED)
        )
        return Backfilled(
            self.log.store.uri,
            list(filter(None, receipts)),
            [(self.text(at), why) for at, why in left_alone],
            before_a_clear,
        )

    def text(self, at: int) -> PartitionText:
        """Returns a partition as its receipt would have it."""
        given: Mapping[str, PartitionValue] = self._backfill.partitions[at]
        typed = self.log.history and partition_in(self.log.history.head.schema, given)
        return typed.text if typed else {column: partition_text(value) for column, value in given.items()}

    def pending(self, skipped: dict[int, Skip]) -> Iterator[tuple[int, str | None]]:
        """Yields the partitions that need to run, with the reason if one has run before. It notes those it skips."""
        for at in range(self._backfill.start, len(self._backfill.partitions)):
            job, why = self._backfill.job_for(self._backfill.partitions[at]), None
            if self.log.receipt_of(job.attempt.run_key):
                continue
            with self.log.store.access("check the partitions of"):
                published = self.freshness.check(self.text(at)) if self._backfill.skip_unchanged else None
            if published and not (why := self.freshness.reason_to_run(job, published, self._files_hash)):
                skipped[at] = Skip.EDITED if published.is_edited else Skip.UNCHANGED
            else:
                yield at, why

    def is_superseded(self, at: int, skipped: dict[int, Skip]) -> bool:
        job = self._backfill.job_for(self._backfill.partitions[at])
        try:
            prepare(
                replace(job, attempt=replace(job.attempt, id=self._backfill.attempt.id)),
                self._credentials,
                self.log,
            )
        except Superseded:
            skipped[at] = Skip.SUPERSEDED
            return True
        return False

    def own_receipt(self, at: int) -> Receipt | None:
        """Returns a partition's receipt if this very task has published it."""
        run, partition = self._backfill.attempt.run, self.text(at)
        last = (
            next(self.freshness.publishers(list(partition)).of(partition), None) if "dag_id" in run else None
        )
        return self.log.receipt_of(last.receipt.run_key) if last and last.receipt.run == run else None


@contextlib.contextmanager
def _briefly() -> Iterator[None]:
    """Leaves out of the log the lines that each partition would repeat."""
    loggers = [
        logging.getLogger(f"lance_late_fetch.{name}")
        for name in ("spark.staging", "spark.checks", "modes.rows")
    ]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for logger in loggers:
            logger.setLevel(logging.NOTSET)
