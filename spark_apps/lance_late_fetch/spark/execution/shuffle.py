"""Brings the light rows to the tasks that fetch and write them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession, functions

from lance_late_fetch.catalyst import physical
from lance_late_fetch.catalyst.global_shuffle import shuffled_into
from lance_late_fetch.spark.planning.plan import Plan
from lance_late_fetch.spark.tasks.sizing import cores, is_tiny, task_count

POSITION = "position"
_LIGHT_ROW_BYTES = 64
_ROWS_PER_FRAGMENT = 1_000_000
_FEWEST_TRANSFORMED_ROWS = 64
_CACHE_BATCH_ROWS = "spark.sql.inMemoryColumnarStorage.batchSize"
_CACHE_IS_COMPRESSED = "spark.sql.inMemoryColumnarStorage.compressed"
_SHUFFLE_PARTITIONS = "spark.sql.shuffle.partitions"
_SPARKS_SHUFFLE_PARTITIONS = 200
#: It leaves room for a query that multiplies its rows.
_SCANNED_BYTES_PER_PARTITION = 16 << 20


@dataclass(frozen=True)
class Placed:
    #: In the tasks that will fetch them, in the order in which they are written.
    rows: DataFrame
    #: The same rows, at no cost of a shuffle.
    unplaced: DataFrame
    #: Known unless the rows are written as the query produces them.
    count: int | None = None
    tasks: int | None = None

    @property
    def tasks_at_once(self) -> int:
        slots = cores(self.rows.sparkSession)
        return min(slots, self.tasks or slots)


@contextmanager
def placed(plan: Plan, *, is_transformed: bool = False) -> Iterator[Placed]:
    light = plan.light
    spark = plan.light.sparkSession
    # Rows that no shuffle has moved are still in address order, and computed values may be heavy.
    if (plan.holds_heavy_values and not plan.has_shuffle) or not (plan.fetched_widths or is_transformed):
        yield Placed(light, light)
        return

    keys = sorted(plan.fetched_widths, key=plan.fetched_widths.__getitem__, reverse=True)
    row_bytes = _LIGHT_ROW_BYTES + sum(plan.fetched_widths.values())
    if plan.is_ordered and math.isfinite(plan.most_rows) and not is_transformed:
        tasks = _tasks_for(plan.most_rows, row_bytes, cores(spark))
        shuffled = shuffled_into(light, tasks)
        if shuffled is not None:
            yield Placed(shuffled, light, tasks=tasks)
            return
    if plan.is_ordered or not keys:
        light = light.withColumn(POSITION, functions.monotonically_increasing_id())
        keys = [POSITION]
    if is_tiny(plan.most_rows * row_bytes) and not is_transformed:  # sizing takes longer than writing
        yield Placed(light.coalesce(1).sortWithinPartitions(*keys), light)
        return
    try:
        with set_for_a_while(spark, _settings_for(plan)):
            # Counting, sampling for ranges and shuffling would each run the query's last stage again.
            light.persist()
            spark.sparkContext.setJobDescription("Query the light columns")
            rows = _counted_and_placed(
                light, keys, row_bytes, plan.compression, is_transformed=is_transformed
            )
        yield rows
    finally:
        light.unpersist()


def _settings_for(plan: Plan) -> dict[str, str]:
    """Returns the settings under which the light query runs and is cached."""
    spark = plan.light.sparkSession
    settings = {_CACHE_IS_COMPRESSED: "false"}  # the cache is read only twice
    if plan.holds_heavy_values:
        settings[_CACHE_BATCH_ROWS] = "32"
    # Each partition costs every task a file, and a sort a sample of its own.
    wanted = max(2 * cores(spark), plan.scanned_bytes / _SCANNED_BYTES_PER_PARTITION)
    if wanted < _SPARKS_SHUFFLE_PARTITIONS and spark.conf.get(_SHUFFLE_PARTITIONS, None) is None:
        settings[_SHUFFLE_PARTITIONS] = str(math.ceil(wanted))
    return settings


@contextmanager
def set_for_a_while(spark: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    now = {key: spark.conf.get(key, None) for key in settings}
    # If a run in another thread has set one already, that run puts it back.
    before = {key: value for key, value in now.items() if value != settings[key]}
    for key in before:
        spark.conf.set(key, settings[key])
    try:
        yield
    finally:
        for key, old in before.items():
            if old is None:
                spark.conf.unset(key)
            else:
                spark.conf.set(key, old)


def by_addresses(remembered: DataFrame, widths: Mapping[str, float], *, is_transformed: bool) -> Placed:
    """Places rows that are cached already, whatever their order."""
    keys = sorted(widths, key=widths.__getitem__, reverse=True) or remembered.columns[-1:]
    return _counted_and_placed(
        remembered, keys, _LIGHT_ROW_BYTES + sum(widths.values()), is_transformed=is_transformed
    )


def _counted_and_placed(
    light: DataFrame, keys: Sequence[str], row_bytes: float, compression: float = 1, *, is_transformed: bool
) -> Placed:
    slots = cores(light.sparkSession)
    rows = physical.count(light)
    if is_transformed:
        # A model can take longer over a few rows than a copy takes over gigabytes.
        tasks = _tasks_for(rows, row_bytes, slots, min(slots, rows // _FEWEST_TRANSFORMED_ROWS))
    else:
        tasks = _tasks_for(rows, row_bytes, slots, compression=compression)
    return Placed(in_ranges(light, keys, tasks), light, rows, tasks)


def _tasks_for(rows: float, row_bytes: float, slots: int, at_least: int = 1, compression: float = 1) -> int:
    fewest = max(1, at_least, math.ceil(rows / _ROWS_PER_FRAGMENT))
    return task_count(rows * row_bytes, slots, fewest, compression=compression)


def in_ranges(light: DataFrame, keys: Sequence[str], tasks: int) -> DataFrame:
    """Gives each task an equal range of addresses, which keeps a fragment's hits together."""
    return light.repartitionByRange(tasks, *keys).sortWithinPartitions(*keys)
