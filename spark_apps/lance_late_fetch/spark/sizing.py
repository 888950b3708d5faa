"""How many tasks a step gets. Spark would size them by the addresses, which are tiny."""

import math

from pyspark.sql import SparkSession

_SMALLEST_TASK_BYTES = 32 << 20
_LARGEST_TASK_BYTES = 1 << 30


def cores(spark: SparkSession) -> int:
    return spark.sparkContext.defaultParallelism


def task_count(size: float, cores: int, at_least: int = 1) -> int:
    """Uses every core unless the work is tiny, in whole waves so that none idles at the end."""
    needed = max(at_least, math.ceil(size / _LARGEST_TASK_BYTES))
    if needed > cores:
        return math.ceil(needed / cores) * cores
    return max(needed, min(cores, int(size // _SMALLEST_TASK_BYTES)))
