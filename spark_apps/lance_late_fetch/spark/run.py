"""What a driver does with a job or a query, on a Spark session that it is given."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pyspark.sql import SparkSession

from lance_late_fetch.catalyst import launch
from lance_late_fetch.commit.loop import commit
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import LateFetchError
from lance_late_fetch.modes import dispatch
from lance_late_fetch.spark.failures import diagnosed
from lance_late_fetch.spark.inputs import Inputs, open_inputs
from lance_late_fetch.spark.plan import plan_frame
from lance_late_fetch.spark.staging import staging
from lance_late_fetch.spec.explanation import Explanation
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import require_fixed_since
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table import layout
from lance_late_fetch.table.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InSession:
    """The launcher that runs a job in this process. A driver can run many jobs by it, one after another."""

    spark: SparkSession
    #: Whether to leave the figures for a report in the target.
    for_report: bool = False

    def launch(self, job: Job, credentials: Credentials) -> None:
        target, path = (
            Store(job.target.table, credentials.target),
            layout.parquet_listings(job.attempt.run_key),
        )
        has_files = len(job.query.pins) < len(job.query.sources)

        def inputs(session: SparkSession) -> Inputs:
            recorded = target.read_json(path) if has_files else None
            opened = open_inputs(session, job.query, credentials, recorded or {})
            if has_files and recorded is None:
                target.write_json(path, opened.listings)
            return opened

        with own_session(self.spark) as session:
            publish(job, credentials, lambda: inputs(session), for_report=self.for_report)
        if has_files:
            with contextlib.suppress(LateFetchError):
                target.delete(path)


def publish(
    job: Job, credentials: Credentials, inputs: Callable[[], Inputs], *, for_report: bool = False
) -> Receipt:
    """Stages and commits a prepared job, unless an earlier start of its driver has done so."""
    target, started = Store(job.target.table, credentials.target), time.monotonic()
    if receipt := ReceiptLog(target).receipt_of(job.attempt.run_key):
        log.info("Try %s of this run has already published.", receipt.try_number)
        return receipt
    job = replace(job, attempt=job.attempt.restarted())
    with diagnosed(), staging(job, inputs(), target, started, for_report=for_report) as stage:
        return commit(target, dispatch.stage(stage))


def explain(spark: SparkSession, query: Query, credentials: Credentials) -> Explanation:
    require_fixed_since(query)
    with diagnosed(), own_session(spark) as session:
        inputs = open_inputs(session, query, credentials, {})
        return plan_frame(inputs.frame, inputs.stand_ins, query.require_late, query.trust_indexes).explanation


@contextlib.contextmanager
def own_session(spark: SparkSession) -> Iterator[SparkSession]:
    """Gives a job a copy of the session, so that its views, settings and cached frames end with it."""
    try:
        yield launch.copy_of(spark)
    finally:
        spark.catalog.clearCache()
