"""Publishes one run exactly once."""

import contextlib
import logging
import re
from pathlib import PurePosixPath
from typing import Protocol

from lance_late_fetch.commit.order import leaving_no_trace_if_refused
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import JobError, LateFetchError, TransientError
from lance_late_fetch.freshness.failed_tries import noting_failure
from lance_late_fetch.modes import dispatch
from lance_late_fetch.runner.size import with_size
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table.store import Store

logger = logging.getLogger(__name__)

_OTHER_FORMATS = re.compile(r"\.(parquet|pq|orc|avro|csv|tsv|json|jsonl|ndjson|arrow|gz)")


class Launcher(Protocol):
    def launch(self, job: Job, credentials: Credentials) -> None:
        """Starts a driver for the job, and waits for it. Raises if it sees the job fail."""


def run_once(job: Job, credentials: Credentials, launcher: Launcher) -> Receipt | None:
    """Publishes a run unless a try of it has. Only the target tells that, because exit codes can be lost."""
    target, run_key = Store(job.target.table, credentials.target), job.attempt.run_key
    log = ReceiptLog(target)
    if receipt := log.receipt_of(run_key):
        logger.info("Try %s of this run has already published, so Spark is not started.", receipt.try_number)
        return receipt
    require_table_name(log)
    with noting_failure(job, log), leaving_no_trace_if_refused(target, job.attempt):
        if (prepared := ready(job, credentials, log)) is None:
            return None
        try:
            launcher.launch(prepared, credentials)
        except Exception:
            with contextlib.suppress(LateFetchError):
                log.refresh()
                if receipt := log.receipt_of(run_key):
                    return receipt
            raise
    log.refresh()
    if receipt := log.receipt_of(run_key):
        return receipt
    raise TransientError("Spark's driver exited with code 0, but the target has no commit from this run.")


def ready(job: Job, credentials: Credentials, log: ReceiptLog) -> Job | None:
    """Prepares a job, and adds its size for the launcher."""
    prepared = prepare(job, credentials, log)
    return with_size(prepared, credentials, log) if prepared and job.size is None else prepared


def prepare(job: Job, credentials: Credentials, log: ReceiptLog) -> Job | None:
    """Does what needs no Spark. Returns the job to launch, or None if there is nothing to do."""
    sources = {
        name: Store(pin.table, credentials.sources.get(name, {})) for name, pin in job.query.pins.items()
    }
    with log.store.access("read"):
        return dispatch.prepare(job, sources, log)


def require_table_name(log: ReceiptLog) -> None:
    target = log.store
    if log.history is None and _OTHER_FORMATS.fullmatch(
        suffix := PurePosixPath(target.folder[1]).suffix.lower()
    ):
        raise JobError(
            f"The target {target.uri} is named like a {suffix} file, but a run writes only Lance tables. "
            "Give it a name that ends in .lance."
        )
