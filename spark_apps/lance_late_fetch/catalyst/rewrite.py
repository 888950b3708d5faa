"""Turns a query over stand-ins into one over real scans, which returns addresses in place of heavy columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pyspark.sql import DataFrame

from lance_late_fetch.catalyst import jvm, statement
from lance_late_fetch.catalyst.bind import Need, ScanBuilder, bind
from lance_late_fetch.catalyst.file_functions import with_file_columns
from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.catalyst.lineage import Lineage, Threaded
from lance_late_fetch.catalyst.sequences import Named, picked
from lance_late_fetch.catalyst.thread import thread
from lance_late_fetch.catalyst.trace import Tracer
from lance_late_fetch.catalyst.window_hash import with_hashed_window
from lance_late_fetch.reading.assemble import ROW
from lance_late_fetch.reading.source import Column, Source


@dataclass(frozen=True)
class ResultColumn:
    name: str
    #: The source columns that it passes through unchanged. Empty if it is computed.
    origins: tuple[Column, ...]
    #: Whether the query can make it null where its origins are not.
    padded: bool
    #: The light frame's column that holds its values. None if they are fetched.
    carried: str | None
    #: If they are fetched: for each origin, the light frame's column with its addresses.
    addresses: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rewritten:
    light: DataFrame
    columns: list[ResultColumn]
    needs: list[Need]
    is_ordered: bool


def rewrite(
    frame: DataFrame, sources: Mapping[int, Source], build: ScanBuilder, rows_of: Source | None = None
) -> Rewritten:
    """Rewrites a query. If a column comes from the source `rows_of`, each row also gets its address there."""
    spark = frame.sparkSession
    plan = with_file_columns(frame, statement.prepared(frame), sources)
    threaded, plan_leaves = thread(spark, plan, sources)
    output = threaded.output
    tracer = Tracer(jvm.analyzed(frame), sources)
    #: The key of each attribute that the light frame keeps → its name there.
    names: dict[int, str] = {}

    def selected(key: int) -> str:
        return names.setdefault(key, f"c{len(names)}")

    columns = []
    for position, (name, key) in enumerate(zip(frame.columns, Named(plan.output()).order, strict=True)):
        known = threaded.lineage.get(key)
        if known:
            columns.append(_passed_through(name, key, known, selected))
        else:
            columns.append(ResultColumn(name, tracer.trace(position), padded=True, carried=selected(key)))
    row = _row_address(threaded, rows_of) if rows_of else []
    kept = picked(output.sequence, [output.positions[key] for key in names], row)
    bound, needs = bind(spark, jvm.project(kept, threaded.plan), plan_leaves, build)
    # The reason why a heavy column is shuffled quotes the plan, which should then be the user's own.
    if not any(wanted.is_heavy_value for need in needs for wanted in need.columns):
        bound = with_hashed_window(bound)
    light = jvm.frame_of(spark, bound).toDF(*names.values(), *[ROW] * len(row))
    return Rewritten(light, columns, needs, statement.is_ordered(plan))


def _passed_through(name: str, key: int, known: Lineage, selected: Callable[[int], str]) -> ResultColumn:
    """`selected` keeps an attribute in the light frame, and returns its name there."""
    origins = tuple(known.columns)
    if not any(column.by_address for column in origins):
        return ResultColumn(name, origins, known.padded, carried=selected(key))
    addresses = tuple(selected(address) for _, address in known.origins)
    return ResultColumn(name, origins, known.padded, carried=None, addresses=addresses)


def _row_address(threaded: Threaded, source: Source) -> list[Node]:
    """Returns one column with each row's address in a source. Empty if no column comes from that source."""
    for known in threaded.lineage.values():
        found = [threaded.output[key] for column, key in known.origins if column.source == source.name]
        if found:
            return [jvm.alias(jvm.expression("Coalesce", jvm.seq(found)), ROW)]
    return []
