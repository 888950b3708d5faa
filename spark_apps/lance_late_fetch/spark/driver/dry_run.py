"""Tries a query without publishing it: what it would do, and its first rows."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from pyspark.sql import SparkSession

from lance_late_fetch.calling.transform import Transform, transform_inputs
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import JobError
from lance_late_fetch.modes.kept_rows import has_increments
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spark.driver.run import opened
from lance_late_fetch.spark.planning.plan import explained, plan_frame
from lance_late_fetch.spark.reporting.failures import diagnosed
from lance_late_fetch.spark.sources.file_loads import FileLoads
from lance_late_fetch.spark.sources.file_sources import FileSources, list_sources
from lance_late_fetch.spark.sources.inputs import Inputs, Sources
from lance_late_fetch.spark.tasks.workers import PreviewTask, answers
from lance_late_fetch.spec.explanation import ORDERED_RESULT, Explanation, Preview
from lance_late_fetch.spec.job import Target
from lance_late_fetch.spec.modes.base import require_fixed_since
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.table.store import Store


def explain(
    spark: SparkSession, query: Query, credentials: Credentials, target: Target | None = None
) -> Explanation:
    """Plans a query. Without a `target`, the explanation is that for a new table."""
    head = None
    log = None
    if target:
        store = Store(target.table, credentials.target)
        head = store.open()
        log = None if head is None else ReceiptLog(store)
    with _inputs(spark, query, credentials, target) as inputs:
        plan = plan_frame(inputs.frame, inputs.stand_ins, query.require_late, query.trust_indexes)
        read = []
        if query.transform:
            read = transform_inputs(query, plan.schema).names
        passing = set(plan.schema.names).difference(read)
        if head is not None:
            explanation = explained(plan, head.schema, head.data_storage_version, passing)
        else:
            explanation = explained(plan, None, target.mode.creates.file_version if target else None, passing)
        notes = [_about_keeping(query, plan.is_ordered, log)]
        if query.functions:
            notes.append(
                "A function in SQL runs for every row on every run. Costly work belongs in a transform, whose results "
                "can be reused."
            )
        return replace(explanation, notes=notes)


def _about_keeping(query: Query, is_ordered: bool, log: ReceiptLog | None) -> str:
    if is_ordered:
        return f"It cannot keep rows. {ORDERED_RESULT}"
    if log is not None and has_increments(log):
        return "It cannot keep rows, because increments are written to its target."
    if query.transform:
        return "With keep_unchanged, it can keep rows if its transform is per_row and it has a code_version."
    return "With keep_unchanged, it can keep the rows that its target has, and write only those that differ."


def preview(
    spark: SparkSession, query: Query, credentials: Credentials, target: Target | None, limit: int
) -> Preview:
    """Returns a query's first rows, after any transform. Only their heavy values are fetched."""
    if query.files and not str(spark.sparkContext.master).startswith("local"):
        raise JobError(
            "A preview loads Files on this machine, so it needs a local Spark. Give no other master."
        )
    with _inputs(spark, query, credentials, target) as inputs:
        plan = plan_frame(
            inputs.frame.limit(limit), inputs.stand_ins, query.require_late, query.trust_indexes
        )
        transform = None
        if query.transform:
            transform = Transform(
                query.transform,
                tuple(transform_inputs(query, plan.schema)),
                "preview",
                query.transform_arguments,
                bool(query.read_columns),
            )
        task = PreviewTask(plan.outputs, transform)
        parts: list[Preview] = answers(plan.light.coalesce(1), task, credentials.secrets)
        if parts:
            return parts[0]
        return task.preview([])


@contextlib.contextmanager
def _inputs(
    spark: SparkSession, query: Query, credentials: Credentials, target: Target | None
) -> Iterator[Inputs]:
    """Opens a query's sources. Any table that stands in for files, or for a missing target, is on this machine."""
    require_fixed_since(query)
    with tempfile.TemporaryDirectory() as folder:
        store = None
        if target:
            store = Store(target.table, credentials.target)
        if target and store and store.open() is None:
            target = replace(target, table=TableRef(folder))
        listings = list_sources(spark, query, credentials)

        def open_with(files: FileSources) -> contextlib.AbstractContextManager[Inputs]:
            return opened(spark, query, target, Sources(credentials, files, Statistics()))

        with (
            diagnosed(),
            contextlib.closing(
                FileLoads(None, query, target, credentials, listings, Store.at(folder))
            ) as loads,
            open_with(loads.for_run(query, target, open_with)) as inputs,
        ):
            yield inputs
