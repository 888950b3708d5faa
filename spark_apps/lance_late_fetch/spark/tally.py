"""Rows and bytes per task. A task that Spark runs twice counts once."""

from pyspark.accumulators import AccumulatorParam
from pyspark.sql import SparkSession

#: (step, task) → rows and bytes.
_Counts = dict[tuple[str, int], tuple[int, int]]


class _Largest(AccumulatorParam[_Counts]):
    def zero(self, value: _Counts) -> _Counts:
        return {}

    def addInPlace(self, value1: _Counts, value2: _Counts) -> _Counts:
        value1.update({key: max(counts, value1.get(key, counts)) for key, counts in value2.items()})
        return value1


class Tally:
    def __init__(self, spark: SparkSession) -> None:
        self._counts = spark.sparkContext.accumulator({}, _Largest())
        #: Step → the tasks that it has.
        self.tasks: dict[str, int] = {}

    def record(self, step: str, task: int, rows: int, size: int) -> None:
        """On a worker. The driver hears of it when the task ends."""
        self._counts.add({(step, task): (rows, size)})

    def by_task(self, step: str) -> dict[int, tuple[int, int]]:
        return {task: counts for (name, task), counts in self._counts.value.copy().items() if name == step}

    def total(self, step: str) -> tuple[int, int]:
        counts = self.by_task(step).values()
        return sum(rows for rows, _ in counts), sum(size for _, size in counts)
