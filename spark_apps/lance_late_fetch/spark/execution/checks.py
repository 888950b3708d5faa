"""Runs the checks as queries on the staged rows, so that late fetch keeps heavy values out of them too."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pyspark.sql import Column as SparkColumn
from pyspark.sql import DataFrame, Row, SparkSession, functions

from lance_late_fetch.arrow.types import is_bytes, is_text, plain_type, spark_type
from lance_late_fetch.catalyst import leaves
from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.reading.assemble import ROW
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.spark.planning.plan import plan_frame
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.query import quoted
from lance_late_fetch.spec.reads import Selection
from lance_late_fetch.spec.values import counted
from lance_late_fetch.table.columns import find_name

log = logging.getLogger(__name__)

_EXAMPLES = 5
#: The name of the staged rows in messages. A job may call one of its own sources "result".
_RESULT = "the result"


@dataclass(frozen=True)
class Fanout:
    """How the query's rows spread over the rows of its first Lance source."""

    source: Source
    #: Source rows that the result has rows from.
    inputs: int
    #: (address, rows) of those with the most.
    worst: list[tuple[int, int]]


def measure_fanout(light: DataFrame, source: Source) -> Fanout:
    counts = light.where(functions.col(ROW).isNotNull()).groupBy(ROW).count()
    worst = counts.orderBy(functions.desc("count"), ROW).take(_EXAMPLES)
    return Fanout(source, counts.count(), [(row[0], row[1]) for row in worst])


def require_columns(checks: Checks, names: Sequence[str]) -> None:
    for name in (*checks.unique, *checks.not_null):
        if find_name(name, names) is None:
            raise JobError(f"A check names column {name!r}, which the result lacks. {choices(name, names)}")


def run_checks(
    spark: SparkSession,
    checks: Checks,
    staged: Table,
    rows: int,
    others: dict[int, Source],
    fanout: Fanout | None,
) -> list[tuple[str, Selection]]:
    """Raises if a check fails. Returns what was read of `others`, the job's sources, which a predicate may use."""
    spark.sparkContext.setJobDescription("Check")
    result = _Result(spark, staged, checks, others)
    failures = [*_bounds(checks, rows, fanout), *result.failures()]
    if failures:
        raise JobError("\n".join([*failures, "A check failed, so this result was not published."]))
    log.info("All checks passed.")
    return result.reads


def failures_in(spark: SparkSession, checks: Checks, staged: Table) -> list[str]:
    """Returns what fails of the checks on single rows and on keys."""
    spark.sparkContext.setJobDescription("Check the key")
    return list(_Result(spark, staged, checks, {}).failures())


def _bounds(checks: Checks, rows: int, fanout: Fanout | None) -> Iterator[str]:
    if checks.min_rows is not None and rows < int(checks.min_rows):
        yield f"min_rows: the result has {counted(rows, 'row')}, fewer than {int(checks.min_rows):,}."
    if checks.max_rows is not None and rows > int(checks.max_rows):
        yield f"max_rows: the result has {counted(rows, 'row')}, more than {int(checks.max_rows):,}."
    if checks.max_fanout is None or fanout is None:
        return
    bound = float(checks.max_fanout)
    name = fanout.source.name
    worst = [(address, count) for address, count in fanout.worst if count > max(bound, 1)]
    if worst:
        keys = "; ".join(f"{fanout.source.key_at(address)} gives {count}" for address, count in worst)
        yield f"max_fanout: one row of {name} gives {worst[0][1]} rows, more than {bound:g}: {keys}."
    elif rows > bound * fanout.inputs:
        inputs = counted(fanout.inputs, "row")
        yield f"max_fanout: {inputs} of {name} give {counted(rows, 'row')}, more than {bound:g} each."


class _Result:
    def __init__(self, spark: SparkSession, staged: Table, checks: Checks, others: dict[int, Source]) -> None:
        self.source = Source(_RESULT, staged)
        self._checks = checks
        self.reads: list[tuple[str, Selection]] = []
        rdd_id, self._frame = leaves.stand_in(spark, self.source)
        self._stand_ins = {**others, rdd_id: self.source}
        light = [name for name, column in self.source.columns.items() if not column.by_address]
        self._shown = [name for name in map(self._name, checks.unique) if name in light] or light[:1]

    def failures(self) -> Iterator[str]:
        for name in self._checks.not_null:
            yield from self._none(f"not_null: {name} is null in", self._column(name).isNull())
        for predicate in self._checks.predicates:
            is_true = functions.coalesce(functions.expr(predicate.strip().rstrip(";")), functions.lit(False))
            yield from self._none(f"predicate: {predicate} is not true in", ~is_true)
        if self._checks.unique:
            yield from self._repeats()

    def _none(self, what: str, condition: SparkColumn) -> Iterator[str]:
        bad = self._frame.where(condition)
        count = self._rows(bad.groupBy().count())[0][0]
        if count:
            examples = []
            if self._shown:
                examples = self._rows(bad.select(*map(self._column, self._shown)).limit(_EXAMPLES))
            yield f"{what} {counted(count, 'row')}{''.join(f'; {self._key(row)}' for row in examples)}."

    def _repeats(self) -> Iterator[str]:
        shown = [functions.first(self._column(name)).alias(f"k{i}") for i, name in enumerate(self._shown)]
        groups = self._frame.groupBy(*map(self._key_part, self._checks.unique))
        repeated = groups.agg(functions.count("*").alias("copies"), *shown).where("copies > 1")
        count = self._rows(repeated.groupBy().count())[0][0]
        if count:
            columns = [*(f"k{i}" for i in range(len(shown))), "copies"]
            examples = self._rows(
                repeated.select(*columns).orderBy(functions.desc("copies")).limit(_EXAMPLES)
            )
            keys = "".join(f"; {self._key(row)} {row[-1]} times" for row in examples)
            yield f"unique: {count:,} values of ({', '.join(self._checks.unique)}) repeat{keys}."

    def _key_part(self, name: str) -> SparkColumn:
        """Returns a column of the key. A heavy one is compared by its digest."""
        column = self.source.columns[self._name(name)]
        value = self._column(name)
        kind = plain_type(column.field.type)
        if not column.is_heavy or spark_type(kind) is None:
            return value
        digest = functions.sha2(value if is_text(kind) or is_bytes(kind) else functions.to_json(value), 256)
        return digest.alias(f"digest of {name}")

    def _key(self, row: Row) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in zip(self._shown, row, strict=False))

    def _name(self, name: str) -> str:
        return find_name(name, list(self.source.columns)) or name

    def _column(self, name: str) -> SparkColumn:
        return functions.col(quoted(self._name(name)))

    def _rows(self, frame: DataFrame) -> list[Row]:
        plan = plan_frame(frame, self._stand_ins)
        shuffled = plan.explanation.shuffled_columns
        if shuffled:
            raise JobError(
                f"A check would shuffle {', '.join(shuffled)}. Compare a hash, such as md5, in its place."
            )
        self.reads += plan.reads
        return plan.light.collect()
