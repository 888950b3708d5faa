"""Joins two tables' rows by key. No key or address goes to the driver."""

from collections.abc import Mapping, Sequence
from functools import reduce

from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.pandas.types import from_arrow_schema

from lance_late_fetch.reading.addresses import ADDRESS
from lance_late_fetch.reading.keys import NEW, OLD, ROW_ID, KeyScan
from lance_late_fetch.spark.tasks.shipping import shipped
from lance_late_fetch.spark.tasks.sizing import cores, task_count
from lance_late_fetch.spark.tasks.workers import KeyTask

_KEY_ROW_BYTES = 128
_GROUP = "scan"


def matches(spark: SparkSession, new: KeyScan, old: Sequence[KeyScan], how: str = "inner") -> DataFrame:
    """Returns NEW, OLD and ROW_ID for each pair of rows with equal keys."""
    parts = new.schema.names[: len(new.key)]
    these = _keys(spark, new).withColumnRenamed(ADDRESS, NEW).drop(ROW_ID)
    those = reduce(DataFrame.union, (_keys(spark, scan) for scan in old)).withColumnRenamed(ADDRESS, OLD)
    # A broadcast would pass through the driver.
    return these.hint("merge").join(those, parts, how).select(NEW, OLD, ROW_ID)


def count_keys(spark: SparkSession, scans: Mapping[str, Sequence[KeyScan]], condition: str) -> int:
    """See `Staging.count_keys`. A key with a null is none."""
    frames = [
        _keys(spark, scan).drop(ADDRESS, ROW_ID).withColumn(_GROUP, functions.lit(name))
        for name, group in scans.items()
        for scan in group
    ]
    keys = reduce(DataFrame.union, frames).dropna()
    counts = [functions.count_if(keys[_GROUP] == name).alias(name) for name in scans]
    return keys.groupBy(*keys.drop(_GROUP).columns).agg(*counts).where(condition).count()


def by_fragment(rows: DataFrame) -> DataFrame:
    """Gives all OLD addresses in a fragment to one task, in order."""
    return rows.select(OLD).repartition(functions.shiftright(OLD, 32)).sortWithinPartitions(OLD)


def first_matches(spark: SparkSession, new: KeyScan, old: KeyScan) -> DataFrame:
    """Returns each new row once, with its first match. Each task gets the rows that have one before the others."""
    pairs = matches(spark, new, [old], "left")
    tasks = len(new.fragment_ids)  # as many as have staged the rows
    rows = pairs.groupBy(NEW).agg(functions.min(OLD).alias(OLD), functions.min_by(ROW_ID, OLD).alias(ROW_ID))
    return rows.repartitionByRange(tasks, NEW).sortWithinPartitions(functions.col(OLD).isNull(), NEW)


def _keys(spark: SparkSession, scan: KeyScan) -> DataFrame:
    wanted = set(scan.fragment_ids)
    rows = sum(
        int(count) for number, count in zip(*scan.table.fragment_rows(), strict=True) if number in wanted
    )
    tasks = max(1, min(len(wanted), task_count(rows * _KEY_ROW_BYTES, cores(spark), rows=rows)))
    task = shipped(KeyTask(scan, tasks), scan.table.store.secrets)
    return spark.range(0, tasks, 1, tasks).mapInArrow(task, from_arrow_schema(scan.schema))
