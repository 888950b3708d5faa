"""Runs a task on the light rows of each bucket, sorted by the key."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from lance_late_fetch.catalyst import jvm, leaves
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.spark.execution.shuffle import set_for_a_while
from lance_late_fetch.spark.planning.plan import Plan, plan_frame
from lance_late_fetch.spark.tasks.shipping import Task, shipped
from lance_late_fetch.spark.tasks.workers import answering
from lance_late_fetch.writing.bucket_sort import SAME_BUCKET, BucketSort

#: Spark 3.5 limits a batch only by its rows, and each of these is a chunk.
_SETTINGS = {} if jvm.IS_SPARK_4 else {"spark.sql.execution.arrow.maxRecordsPerBatch": "1000"}


@contextmanager
def answering_by_bucket(
    light: DataFrame, sort: BucketSort, task: Task, secrets: Sequence[str]
) -> Iterator[DataFrame]:
    """Gives the task's answers. Collect them within the block."""
    buckets = sort.destination.buckets
    assert buckets is not None

    def merge_and_run(chunks: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return task(sort.merged(chunks))

    schema = from_arrow_schema(sort.chunk_schema, prefer_timestamp_ntz=True)
    with set_for_a_while(light.sparkSession, _SETTINGS):
        chunks = light.mapInArrow(shipped(sort.chunks, secrets), schema)
        by_bucket = chunks.repartition(buckets.count, SAME_BUCKET).sortWithinPartitions(*sort.order.names)
        yield answering(by_bucket, merge_and_run, secrets)


def plan_a_copy(spark: SparkSession, staged: Table) -> Plan:
    source = Source("the result", staged)
    rdd_id, frame = leaves.stand_in(spark, source)
    return plan_frame(frame, {rdd_id: source})
