"""A whole job on a given Spark session: plan, fetch and write, publish."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from lance_late_fetch.catalyst import physical
from lance_late_fetch.explanation import Explanation
from lance_late_fetch.job import Attempt, Credentials, Query, Target, query_hash
from lance_late_fetch.location import Location
from lance_late_fetch.receipt import Receipt
from lance_late_fetch.spark.failures import diagnose
from lance_late_fetch.spark.plan import Plan, plan_query
from lance_late_fetch.spark.shuffle import fetch_and_write
from lance_late_fetch.spark.sizing import cores
from lance_late_fetch.spark.workers import RemovalTask, WriteTask, answers
from lance_late_fetch.storage.destination import Destination, prepare_destination
from lance_late_fetch.storage.publish import Publication, publish
from lance_late_fetch.storage.replaced_rows import Planned
from lance_late_fetch.storage.source import Source, Table
from lance_late_fetch.storage.tables import open_latest

log = logging.getLogger(__name__)

_FRAGMENTS_PER_TASK = 500


def explain(spark: SparkSession, query: Query, credentials: Credentials) -> Explanation:
    with _diagnosed():
        return _plan(spark, query, credentials).explanation


def run(
    spark: SparkSession, query: Query, target: Target, attempt: Attempt, credentials: Credentials
) -> Receipt:
    location, start = Location(target.uri, credentials.target), time.monotonic()
    spark.sparkContext.setJobGroup(attempt.id, "Plan")
    with _diagnosed():
        plan = _plan(spark, query, credentials)
        for line in plan.explanation.lines():
            log.info("%s", line)
        destination = prepare_destination([output.field for output in plan.outputs], target, location)
        written = fetch_and_write(plan, WriteTask(plan.outputs, destination, tuple(credentials.secrets)))
        planned = _find_replaced_rows(spark, destination, credentials)
        stages = physical.stages(spark, attempt.id)
    files = [file for task in written.staged for fragment in task.fragments for file in fragment.files]
    receipt = Receipt(
        target_uri=target.uri,
        partition=destination.partition.text,
        rows=written.rows,
        sources={name: pin.to_json() for name, pin in query.sources.items()},
        query_hash=query_hash(query, target),
        run=dict(attempt.run),
        run_key=attempt.run_key,
        task_key=attempt.task_key,
        attempt_id=attempt.id,
        try_number=attempt.try_number,
        started_at=attempt.started_at.isoformat(),
        late_columns=plan.explanation.late_columns,
        shuffle_bytes=sum(stage.shuffle_bytes for stage in stages),
        fetched_bytes=sum(task.fetched_bytes for task in written.staged),
        spilled_bytes=sum(stage.spilled_bytes for stage in stages),
        seconds=round(time.monotonic() - start, 3),
        written_bytes=sum(file.file_size_bytes or 0 for file in files),
    )
    own_pins = [
        table.pin for table in _tables(query, credentials).values() if table.location.is_same_as(location)
    ]
    log.info("Wrote %s rows in %s files. Committing.", f"{written.rows:,}", len(files))
    return publish(Publication(destination, written.staged, receipt, target.allow_empty, own_pins, planned))


def _find_replaced_rows(spark: SparkSession, destination: Destination, credentials: Credentials) -> Planned:
    """In a large target, the executors search for the partition. The driver reads only what changes later."""
    if not destination.exists or not destination.partition.values:
        return {}
    tasks = min(cores(spark), len(open_latest(destination.location).get_fragments()) // _FRAGMENTS_PER_TASK)
    if tasks < 2:
        return {}
    spark.sparkContext.setJobDescription("Find the rows to replace")
    parts = answers(
        spark.range(0, tasks, 1, tasks), RemovalTask(destination, tasks, tuple(credentials.secrets))
    )
    return {state: plan for part in parts for state, plan in part.items()}


def _tables(query: Query, credentials: Credentials) -> dict[str, Table]:
    return {
        name: Table(pin, Location(pin.uri, credentials.sources.get(name, {})))
        for name, pin in query.sources.items()
    }


def _plan(spark: SparkSession, query: Query, credentials: Credentials) -> Plan:
    sources = {
        name: Source(name, table, query.require_late) for name, table in _tables(query, credentials).items()
    }
    return plan_query(spark, query, sources)


@contextmanager
def _diagnosed() -> Iterator[None]:
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        raise diagnose(error) from error
