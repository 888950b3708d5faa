"""Brings the light rows to the tasks that fetch and write them."""

import math
from dataclasses import dataclass

from pyspark.sql import DataFrame, functions

from lance_late_fetch.catalyst import physical
from lance_late_fetch.spark.plan import Plan
from lance_late_fetch.spark.sizing import cores, is_tiny, task_count
from lance_late_fetch.spark.workers import WriteTask, answers
from lance_late_fetch.storage.write import Staged

_POSITION = "position"
_LIGHT_ROW_BYTES = 64
_ROWS_PER_FRAGMENT = 1_000_000
_CACHE_BATCH_ROWS = "spark.sql.inMemoryColumnarStorage.batchSize"


@dataclass(frozen=True)
class Written:
    staged: list[Staged]
    #: The rows that the query produced, counted apart from those written.
    rows: int


def fetch_and_write(plan: Plan, task: WriteTask) -> Written:
    light, spark = plan.light, plan.light.sparkSession
    # Rows that no shuffle has moved are still in address order, and computed values may be heavy.
    if not plan.fetched_widths or (plan.holds_heavy_values and not plan.has_shuffle):
        return _write_uncounted(light, task)

    keys = sorted(plan.fetched_widths, key=plan.fetched_widths.__getitem__, reverse=True)
    if plan.is_ordered:
        light, keys = light.withColumn(_POSITION, functions.monotonically_increasing_id()), [_POSITION]
    row_bytes = _LIGHT_ROW_BYTES + sum(plan.fetched_widths.values())
    if is_tiny(plan.most_rows * row_bytes):  # sizing it would take longer than writing it
        return _write_uncounted(light.coalesce(1).sortWithinPartitions(*keys), task)
    if plan.holds_heavy_values:
        spark.conf.set(_CACHE_BATCH_ROWS, "32")
    # Counting, sampling for ranges and shuffling would each run the query's last stage again.
    light.persist()
    try:
        spark.sparkContext.setJobDescription("Query the light columns")
        rows = physical.count(light)
        tasks = task_count(rows * row_bytes, cores(spark), at_least=math.ceil(rows / _ROWS_PER_FRAGMENT) or 1)
        # Equal ranges of addresses keep a fragment's hits together, and split one that has very many.
        return Written(_write(light.repartitionByRange(tasks, *keys).sortWithinPartitions(*keys), task), rows)
    finally:
        light.unpersist()


def _write_uncounted(rows: DataFrame, task: WriteTask) -> Written:
    staged = _write(rows, task)
    return Written(staged, sum(part.rows_received for part in staged))


def _write(rows: DataFrame, task: WriteTask) -> list[Staged]:
    rows.sparkSession.sparkContext.setJobDescription("Fetch and write")
    return answers(rows, task)
