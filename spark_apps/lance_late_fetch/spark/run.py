"""What a driver does with a job or a query, on a Spark session that it is given."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from pyspark.sql import SparkSession

from lance_late_fetch.catalyst import launch
from lance_late_fetch.commit.loop import commit
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import JobError, LateFetchError
from lance_late_fetch.modes import dispatch
from lance_late_fetch.modes.own_target import open_target
from lance_late_fetch.reading.listings import Listing
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.runner.backfill import run_partitions
from lance_late_fetch.spark.failures import diagnosed
from lance_late_fetch.spark.inputs import Inputs, open_inputs
from lance_late_fetch.spark.parquet import list_parquet
from lance_late_fetch.spark.plan import explained, plan_frame
from lance_late_fetch.spark.staging import staging
from lance_late_fetch.spark.withheld import withholding_values
from lance_late_fetch.spec.backfill import Backfill
from lance_late_fetch.spec.explanation import Explanation
from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import partition_columns, require_fixed_since
from lance_late_fetch.spec.query import Parquet, Query
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.table import layout
from lance_late_fetch.table.rounds import until_current
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.transform import transform_inputs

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
        listings: dict[str, Listing] = {}
        if len(job.query.pins) < len(job.query.sources) and not (listings := target.read_json(path) or {}):
            target.write_json(path, listings := _list_files(self.spark, job.query))
        figures = (
            layout.measurements(job.attempt.run_key, job.attempt.try_number) if self.for_report else None
        )
        launcher = _OnListedFiles(self.spark, listings, figures)
        if isinstance(job, Backfill):
            run_partitions(job, credentials, launcher, lambda name, _: digest(listings[name]))
        else:
            launcher.launch(job, credentials)
        if listings:
            with contextlib.suppress(LateFetchError):
                target.delete(path)


@dataclass(frozen=True)
class _OnListedFiles:
    spark: SparkSession
    listings: dict[str, Listing]
    figures_path: str | None

    def launch(self, job: Job, credentials: Credentials) -> None:
        publish(
            job,
            credentials,
            partial(_opened, self.spark, job.query, job.target, credentials, self.listings),
            self.figures_path,
        )


def publish(
    job: Job,
    credentials: Credentials,
    inputs: Callable[[Statistics], AbstractContextManager[Inputs]],
    figures_path: str | None = None,
) -> Receipt:
    """Stages and commits a prepared job, unless an earlier start of its driver has done so."""
    target, started = Store(job.target.table, credentials.target), time.monotonic()
    statistics = Statistics(target, partition_columns(job.target.mode))

    def attempt() -> Receipt:
        if receipt := ReceiptLog(target).receipt_of(job.attempt.run_key):
            log.info("Try %s of this run has already published.", receipt.try_number)
            return receipt
        own = replace(job, attempt=job.attempt.restarted())
        with (
            withholding_values(job.query),
            diagnosed(),
            inputs(statistics) as opened,
            staging(own, opened, target, statistics, started, figures_path) as stage,
        ):
            return commit(target, dispatch.stage(stage))

    receipt = until_current(target.uri, attempt)
    statistics.save()
    return receipt


def explain(
    spark: SparkSession, query: Query, credentials: Credentials, target: Target | None = None
) -> Explanation:
    """Plans a query. Without a `target`, the explanation is that for a new table."""
    require_fixed_since(query)
    with tempfile.TemporaryDirectory() as folder:
        head = Store(target.table, credentials.target).open() if target else None
        if target and head is None:
            target = replace(target, table=TableRef(folder))  # for the empty table that stands for it
        with (
            diagnosed(),
            _opened(spark, query, target, credentials, _list_files(spark, query), Statistics()) as inputs,
        ):
            plan = plan_frame(inputs.frame, inputs.stand_ins, query.require_late, query.trust_indexes)
            read = transform_inputs(query, plan.schema).names if query.transform else []
            passing = set(plan.schema.names).difference(read)
            if head is not None:
                return explained(plan, head.schema, head.data_storage_version, passing)
            new_table = getattr(target and target.mode, "new_table", None)
            return explained(plan, None, new_table and new_table.file_version, passing)


def _list_files(spark: SparkSession, query: Query) -> dict[str, Listing]:
    with diagnosed():
        return {
            name: list_parquet(spark, each)
            for name, each in query.sources.items()
            if isinstance(each, Parquet)
        }


@contextlib.contextmanager
def _opened(
    spark: SparkSession,
    query: Query,
    target: Target | None,
    credentials: Credentials,
    listings: dict[str, Listing],
    statistics: Statistics,
) -> Iterator[Inputs]:
    with own_session(spark) as session, contextlib.ExitStack() as cleanup:
        opener = (
            partial(open_target, target, Store(target.table, credentials.target), cleanup) if target else None
        )
        try:
            with diagnosed():
                inputs = open_inputs(session, query, credentials, listings, statistics, opener)
        except JobError as error:
            if (
                "UNRESOLVED_" in str(error)
                and query.target_as
                and target
                and Store(target.table, credentials.target).open() is None
            ):
                raise JobError(
                    f"{query.target_as} does not exist yet, so it has the first source's columns unless new_table "
                    f"(--new-table-column) gives others. {error}"
                ) from None
            raise
        yield inputs


@contextlib.contextmanager
def own_session(spark: SparkSession) -> Iterator[SparkSession]:
    """Gives a job a copy of the session, so that its views, settings and cached frames end with it."""
    try:
        yield launch.copy_of(spark)
    finally:
        spark.catalog.clearCache()
