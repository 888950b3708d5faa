"""What a driver does with a job, on a Spark session that it is given."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from pyspark.sql import SparkSession

from lance_late_fetch.catalyst import launch
from lance_late_fetch.commit.loop import commit, delete_staged
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import JobError, LateFetchError
from lance_late_fetch.modes import dispatch
from lance_late_fetch.modes.own_target import open_target
from lance_late_fetch.reading.listings import Listing
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.runner.backfill import run_partitions
from lance_late_fetch.spark.failures import diagnosed
from lance_late_fetch.spark.file_sources import FileSources, list_sources, loaded
from lance_late_fetch.spark.inputs import Inputs, open_inputs
from lance_late_fetch.spark.staging import staging
from lance_late_fetch.spark.withheld import withholding_values
from lance_late_fetch.spec.backfill import Backfill
from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import partition_columns
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table import layout
from lance_late_fetch.table.rounds import until_current
from lance_late_fetch.table.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InSession:
    """The launcher that runs a job in this process. A driver can run many jobs by it, one after another."""

    spark: SparkSession
    #: Whether to leave the figures for a report in the target.
    for_report: bool = False

    def launch(self, job: Job, credentials: Credentials) -> None:
        target, run_key = Store(job.target.table, credentials.target), job.attempt.run_key
        # Under a run key of the user's own, a retry may name other files.
        sources = {
            name: each.to_json() for name, each in job.query.sources.items() if name not in job.query.pins
        }
        path, listings = layout.listings(digest([run_key, sources])), dict[str, Listing]()
        if sources:
            if _is_published(job, target):  # its files may be gone by now
                return
            if not (listings := target.read_json(path) or {}):
                target.write_json(path, listings := list_sources(self.spark, job.query, credentials))
        figures = layout.measurements(run_key, job.attempt.try_number) if self.for_report else None
        with loaded(self.spark, job.query, credentials, listings, target, target) as file_sources:
            launcher = _OnListedFiles(self.spark, file_sources, figures)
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
    file_sources: FileSources
    figures_path: str | None

    def launch(self, job: Job, credentials: Credentials) -> None:
        inputs = partial(opened, self.spark, job.query, job.target, credentials, self.file_sources)
        publish(
            job,
            credentials,
            inputs,
            self.figures_path,
            partial(self.file_sources.require_unchanged, job.query),
        )


def _is_published(job: Job, target: Store) -> bool:
    log = ReceiptLog(target)
    return all(log.receipt_of(run.attempt.run_key) for run in job.runs)


def publish(
    job: Job,
    credentials: Credentials,
    inputs: Callable[[Statistics], AbstractContextManager[Inputs]],
    figures_path: str | None = None,
    check_inputs: Callable[[], None] = lambda: None,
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
            inputs(statistics) as given,
            staging(own, given, target, statistics, started, figures_path) as stage,
        ):
            change = dispatch.stage(stage)
            try:
                check_inputs()
            except LateFetchError:
                delete_staged(target, change.owned_files)
                raise
            return commit(target, change)

    receipt = until_current(target.uri, attempt)
    statistics.save()
    return receipt


@contextlib.contextmanager
def opened(
    spark: SparkSession,
    query: Query,
    target: Target | None,
    credentials: Credentials,
    file_sources: FileSources,
    statistics: Statistics,
) -> Iterator[Inputs]:
    with own_session(spark) as session, contextlib.ExitStack() as cleanup:
        opener = (
            partial(open_target, target, Store(target.table, credentials.target), cleanup) if target else None
        )
        try:
            with diagnosed():
                inputs = open_inputs(session, query, credentials, file_sources, statistics, opener)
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
