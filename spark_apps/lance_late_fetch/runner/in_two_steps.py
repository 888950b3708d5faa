"""A run whose driver someone else submits: what comes before that, and what comes after."""

import contextlib
from dataclasses import replace

from lance_late_fetch.commit.order import leaving_no_trace_if_refused
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.driver_protocol import error_from_json
from lance_late_fetch.errors import LateFetchError, TransientError
from lance_late_fetch.freshness.failed_tries import noting_failure
from lance_late_fetch.freshness.for_a_job import check_after
from lance_late_fetch.reading.listings import hasher_without_spark
from lance_late_fetch.runner.backfill import BackfillTarget
from lance_late_fetch.runner.once import ready, require_table_name
from lance_late_fetch.spec.backfill import Backfill, Backfilled, skips_from_json
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table import layout
from lance_late_fetch.table.store import Store


def before_submitting(job: Job, credentials: Credentials) -> Job | None:
    """Returns the job for the driver, or None if there is nothing to publish or to announce."""
    store = Store(job.target.table, credentials.target)
    with leaving_no_trace_if_refused(store, job.attempt):
        if isinstance(job, Backfill):
            target = BackfillTarget(job, credentials, hasher_without_spark(credentials))
            if (prepared := target.prepared()).start < len(job.partitions):
                return prepared
            done = target.outcome(prepared.skipped)
            return prepared if done.receipts or done.before_a_clear else None
        log = ReceiptLog(store)
        require_table_name(log)
        with noting_failure(job, log):
            return job if log.receipt_of(job.attempt.run_key) else ready(job, credentials, log)


def after_submitting(job: Job, credentials: Credentials) -> Receipt | Backfilled:
    """Returns what a driver has published of such a job. Otherwise it raises the error that the driver has left."""
    log, run_key = ReceiptLog(Store(job.target.table, credentials.target)), job.attempt.run_key
    outcome: Receipt | Backfilled | None = None
    if isinstance(job, Backfill):
        skipped = skips_from_json(log.store.read_json(layout.skipped(run_key)) or {})
        with contextlib.suppress(TransientError):
            outcome = BackfillTarget(job, credentials, lambda *_: None).outcome({**job.skipped, **skipped})
    else:
        outcome = log.receipt_of(run_key)
    if outcome is None:
        with noting_failure(job, log):
            if failure := log.store.read_json(layout.failure(run_key)):
                raise error_from_json(failure)
            raise TransientError(
                f"{log.store.table.name} lacks a receipt of this run, and its driver has left no error. So the "
                "job was not submitted, is still running, was killed, or cannot reach the table. See the "
                "submitter's log."
            )
    with contextlib.suppress(LateFetchError):
        log.store.delete(layout.failure(run_key))
    return replace(outcome, outdated=check_after(job, credentials))
