"""The other ways to do a job on Spark. This file is an app for spark-submit."""

import itertools
import json
import math
import pickle
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import lance
import pyarrow as pa
from lance.fragment import write_fragments
from pyspark.sql import DataFrame, Row, SparkSession, functions
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from benchmarks.jobs import JOBS, SHUFFLE_ORDER, Job
from benchmarks.trial import Trial
from lance_late_fetch.arrow.types import spark_type
from lance_late_fetch.catalyst.metrics import stages

_LIGHT = ["id", "ds", "url", "score"]
_BATCH_BYTES = 8_000_000
_RECIPE_BATCH_ROWS = 512
_BYTES_PER_PARTITION = 256_000_000


def scan(
    spark: SparkSession, uri: str, trial: Trial, columns: list[str] | None, where: str | None
) -> DataFrame:
    """With a list of columns, it is the recipe's light scan, and has the address too."""
    options, is_light = trial.storage_options, columns is not None
    dataset = lance.dataset(uri, storage_options=options)
    fields = [(name, spark_type(dataset.schema.field(name).type)) for name in columns or dataset.schema.names]
    schema = pa.schema([*fields, *([("_rowaddr", pa.int64())] if is_light else [])])
    rows = 8192 if "value" not in schema.names else batch_rows(trial)

    def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        table = lance.dataset(uri, storage_options=options)
        for fragment_id in (number for batch in batches for number in batch[0].to_pylist()):
            fragment = table.get_fragment(fragment_id)
            assert fragment is not None
            for batch in fragment.to_batches(
                columns=columns, filter=where, batch_size=rows, with_row_address=is_light, batch_readahead=2
            ):
                yield batch.cast(schema)

    count = len(dataset.get_fragments())
    tasks = min(count, spark.sparkContext.defaultParallelism * (4 if "value" in schema.names else 1))
    return spark.range(0, count, 1, tasks).mapInArrow(read, from_arrow_schema(schema))


def write_lance(frame: DataFrame, uri: str) -> None:
    schema = to_arrow_schema(frame.schema, timezone="UTC")

    def write(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        fragments = write_fragments(pa.RecordBatchReader.from_batches(schema, batches), uri, mode="overwrite")
        yield pa.record_batch({"fragments": [pickle.dumps(fragments)]})

    answers = frame.mapInArrow(write, "fragments binary").collect()
    fragments = [fragment for answer in answers for fragment in pickle.loads(answer[0])]
    lance.LanceDataset.commit(uri, lance.LanceOperation.Overwrite(schema, fragments))


def lance_views(spark: SparkSession, job: Job, trial: Trial, columns: list[str] | None) -> None:
    scan(spark, f"{trial.data}/t.lance", trial, columns, job.where).createOrReplaceTempView("t")
    if job.labels:
        labels = scan(spark, f"{trial.data}/{job.labels}.lance", trial, None, None)
        functions.broadcast(labels).createOrReplaceTempView("labels")


def parquet_views(spark: SparkSession, job: Job, trial: Trial) -> None:
    spark.read.parquet(f"{trial.data}/t.parquet").createOrReplaceTempView("t")
    if job.labels:
        spark.read.parquet(f"{trial.data}/{job.labels}.parquet").createOrReplaceTempView("labels")


def eager_lance(spark: SparkSession, job: Job, trial: Trial) -> None:
    lance_views(spark, job, trial, None)
    write_lance(spark.sql(job.sql()), trial.target)


def eager_parquet(spark: SparkSession, job: Job, trial: Trial) -> None:
    parquet_views(spark, job, trial)
    spark.sql(job.sql()).write.parquet(trial.target)


def semi_join(spark: SparkSession, job: Job, trial: Trial) -> None:
    parquet_views(spark, job, trial)
    keys = functions.broadcast(spark.sql(job.sql("id")))
    spark.table("t").join(keys, "id", "left_semi").write.parquet(trial.target)


def recipe(spark: SparkSession, job: Job, trial: Trial) -> None:
    lance_views(spark, job, trial, [*_LIGHT, *(["value"] if job.hashes_value else [])])
    light = spark.sql(job.sql(", ".join([*_LIGHT, *(["label"] if job.labels else []), "_rowaddr"])))
    uri, options = f"{trial.data}/t.lance", trial.storage_options
    dataset = lance.dataset(uri, storage_options=options)

    def take(rows: Iterable[Row]) -> Iterator[tuple[Any, ...]]:
        table = lance.dataset(uri, storage_options=options)
        for fragment_id, group in itertools.groupby(rows, lambda row: row["_fragid"]):
            fragment = table.get_fragment(fragment_id)
            assert fragment is not None
            while chunk := list(itertools.islice(group, _RECIPE_BATCH_ROWS)):
                taken = fragment.take([row["_rowaddr"] & 0xFFFFFFFF for row in chunk], ["value"]).to_pylist()
                yield from ((*row[:-2], found["value"]) for row, found in zip(chunk, taken, strict=True))

    tasks = min(len(dataset.get_fragments()), 8 * spark.sparkContext.defaultParallelism)
    placed = light.withColumn("_fragid", functions.shiftright("_rowaddr", 32))
    placed = placed.repartition(tasks, "_fragid").sortWithinPartitions("_rowaddr")
    heavy = from_arrow_schema(pa.schema([("value", spark_type(dataset.schema.field("value").type))]))[0]
    result = spark.createDataFrame(
        placed.rdd.mapPartitions(take), light.drop("_rowaddr").schema.add(heavy), verifySchema=False
    )
    # The recipe orders rows by address, so a global order takes a sort afterwards.
    if job.is_shuffle:
        result = result.persist().sort(functions.expr(SHUFFLE_ORDER))
    write_lance(result, trial.target)


def batch_rows(trial: Trial) -> int:
    return max(1, min(4096, int(_BATCH_BYTES / trial.row_bytes)))


def main() -> None:
    trial = Trial(**json.loads(sys.argv[1]))
    spark = SparkSession.builder.config("spark.log.level", "WARN").getOrCreate()
    start, cores = time.perf_counter(), spark.sparkContext.defaultParallelism
    shuffled = trial.size if trial.way.startswith("eager") or JOBS[trial.job].is_shuffle else 1
    spark.conf.set("spark.sql.shuffle.partitions", cores * math.ceil(shuffled / _BYTES_PER_PARTITION / cores))
    spark.conf.set("spark.sql.parquet.columnarReaderBatchSize", batch_rows(trial))
    spark.conf.set("spark.sql.execution.arrow.maxBytesPerBatch", _BATCH_BYTES)
    spark.conf.set("spark.sql.inMemoryColumnarStorage.batchSize", batch_rows(trial))
    spark.sparkContext.setJobGroup("job", trial.way)
    ways = {way.__name__: way for way in (eager_lance, eager_parquet, semi_join, recipe)}
    ways[trial.way](spark, JOBS[trial.job], trial)
    seconds, ran = time.perf_counter() - start, stages(spark, "job")
    trial.report(
        seconds, sum(stage.shuffle_bytes for stage in ran), sum(stage.spilled_bytes for stage in ran)
    )


if __name__ == "__main__":
    main()
