"""How many tasks a step gets. Spark would size them by the addresses, which are tiny."""

import math
from functools import partial

from pyspark.sql import SparkSession

from lance_late_fetch.catalyst import launch

_COPIES_OF_A_ROW = 10
_SMALLEST_ROW_LIMIT = 16 << 20
_LARGEST_ROW_LIMIT = 1 << 30
_SMALLEST_TASK_BYTES = 32 << 20
_LARGEST_TASK_BYTES = 1 << 30
#: A task that has to decode its values takes so much longer.
_MOST_COMPRESSION = 4
_FEWEST_TASK_ROWS = 30_000
#: Each task writes a file. So beyond this, only the size of the work asks for more executors.
_MOST_EXPECTED_CORES = 256


def cores(spark: SparkSession) -> int:
    """Returns how many tasks can run at once, when the cluster has all the executors that it may get.

    Spark's own figure counts those that have registered so far, and dynamic allocation adds one only for a task that
    is waiting.
    """
    context = spark.sparkContext
    setting = partial(spark.conf.get, default=None)
    if str(context.master).startswith("local") or setting("spark.default.parallelism"):
        return context.defaultParallelism
    if str(setting("spark.dynamicAllocation.enabled")).strip().lower() == "true":
        executors = int(setting("spark.dynamicAllocation.maxExecutors") or _MOST_EXPECTED_CORES)
    else:
        executors = int(setting("spark.executor.instances") or 0)
    expected = executors * int(setting("spark.executor.cores") or 1)
    limit = int(setting("spark.cores.max") or 0)
    if limit:
        expected = min(expected or limit, limit)
    slots = int(min(expected, _MOST_EXPECTED_CORES) / float(setting("spark.task.cpus") or 1))
    return max(context.defaultParallelism, slots)


def task_count(size: float, cores: int, at_least: int = 1, rows: int = 0, compression: float = 1) -> int:
    """Returns enough tasks to use every core unless the work is tiny, in whole waves so that none idles at the end.

    A task gets more of what is smaller on disk, so that its file is not one that maintenance would merge.
    """
    stored_size = size / min(compression, _MOST_COMPRESSION)
    needed = max(at_least, math.ceil(stored_size / _LARGEST_TASK_BYTES))
    if needed > cores:
        return math.ceil(needed / cores) * cores
    return max(needed, min(cores, max(int(size // _SMALLEST_TASK_BYTES), rows // _FEWEST_TASK_ROWS)))


def is_tiny(size: float) -> bool:
    return size < _SMALLEST_TASK_BYTES


def largest_row(spark: SparkSession) -> int:
    """Returns the size of a row that fits the heap if each task of an executor holds one, with Spark's copies."""
    is_local = str(spark.sparkContext.master).startswith("local")
    heap = launch.as_bytes(
        spark.conf.get("spark.driver.memory" if is_local else "spark.executor.memory", None) or "1g"
    )
    if is_local:
        slots = cores(spark)
    else:
        slots = int(spark.conf.get("spark.executor.cores", None) or 1)
    return min(max(heap // slots // _COPIES_OF_A_ROW, _SMALLEST_ROW_LIMIT), _LARGEST_ROW_LIMIT)
