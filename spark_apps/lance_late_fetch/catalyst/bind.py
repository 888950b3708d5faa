"""Replaces the stand-ins of a plan by real scans, each as narrow as Catalyst's optimiser allows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from lance_late_fetch.catalyst import jvm, leaves
from lance_late_fetch.catalyst.faulty_keys import require_sound_keys
from lance_late_fetch.catalyst.filters import MOST_TERMS, lance_filter, operands
from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.catalyst.leaves import Leaf
from lance_late_fetch.catalyst.partitioning import Partitioning
from lance_late_fetch.catalyst.sequences import Named, edited, picked, references
from lance_late_fetch.reading.scan import Form, ScanColumn
from lance_late_fetch.reading.source import Source


@dataclass(frozen=True)
class Need:
    """What a plan needs of one leaf."""

    source: Source
    columns: tuple[ScanColumn, ...]
    filters: tuple[str, ...]
    limit: int | None
    #: The key of each column's attribute in the plan.
    keys: tuple[int, ...]


class BuiltScan(NamedTuple):
    frame: DataFrame
    #: In bytes, for the planner.
    size: int
    partitioning: Partitioning | None

    @property
    def rdd_id(self) -> int:
        return int(self.frame._jdf.queryExecution().toRdd().id())


ScanBuilder = Callable[[Need], BuiltScan]


@dataclass(frozen=True)
class _Use:
    """What one place in the optimised plan needs of a leaf."""

    positions: set[int]
    filters: list[str]
    limit: int | None


def bind(
    spark: SparkSession, plan: Node, plan_leaves: list[Leaf], build: ScanBuilder
) -> tuple[Node, list[Need]]:
    """Swaps the leaves of the analysed plan, because an optimised one cannot always be analysed again."""
    by_id = {leaf.node.rdd().id(): leaf for leaf in plan_leaves}
    execution = jvm.frame_of(spark, plan)._jdf.queryExecution()
    require_sound_keys(execution.optimizedPlan(), by_id)
    uses: dict[int, list[_Use]] = {}
    for rdd_id, use in _uses(execution.optimizedPlan(), by_id, limit=None):
        uses.setdefault(rdd_id, []).append(use)

    swaps = []
    needs = []
    for node in jvm.leaves(execution.analyzed()):
        found = leaves.rdd_id(node)
        if found is None or found not in uses:  # a leaf that the optimiser removes is never run
            continue
        positions = sorted(set().union(*(use.positions for use in uses[found])))
        need = _need(by_id[found], node, positions, uses[found])
        needs.append(need)
        swaps.append((node, _scan_node(spark, node, by_id[found], positions, build(need))))
    return execution.analyzed().transformUpWithSubqueries(jvm.scala_map(swaps)), needs


def _need(leaf: Leaf, node: Node, positions: list[int], uses: list[_Use]) -> Need:
    """Returns what a leaf must read. The optimiser may have copied it, and one scan must serve all its uses."""
    filters = [text for text in uses[0].filters if all(text in use.filters for use in uses)]
    keys = Named(node.output()).order
    return Need(
        leaf.source,
        columns=tuple(leaf.columns[position] for position in positions),
        filters=_without_implied(filters),
        limit=_common_limit(uses, filters),
        keys=tuple(keys[position] for position in positions),
    )


def _without_implied(filters: list[str]) -> tuple[str, ...]:
    """Catalyst adds `a IS NOT NULL` to `a = 1`. Leaving it out keeps Lance's plan simple."""
    implied = set()
    for text in filters:
        if not text.endswith(" NULL"):
            column, _, _ = text.partition("` ")
            implied.add(f"{column}` IS NOT NULL")
    return tuple(text for text in filters if text not in implied)


def _common_limit(uses: list[_Use], filters: list[str]) -> int | None:
    """A scan can stop early only if each use has a limit, and the scan applies all of that use's filters."""
    limits = []
    for use in uses:
        if use.limit is None or len(use.filters) != len(filters):
            return None
        limits.append(use.limit)
    return max(limits)


def _uses(node: Node, by_id: dict[int, Leaf], limit: int | None) -> Iterator[tuple[int, _Use]]:
    """Finds each leaf with the projections and filters right above it."""
    above = []
    while node.nodeName() in ("Project", "Filter"):
        above.append(node)
        node = node.child()
    for step in (*above, node):
        for subquery in jvm.items(step.subqueries()):
            yield from _uses(subquery, by_id, None)
    rdd_id = leaves.rdd_id(node)
    if rdd_id is not None and rdd_id in by_id:
        yield rdd_id, _use(node, by_id[rdd_id], above, limit)
    limit = None
    if node.nodeName() == "LocalLimit":
        limit = node.limitExpr().eval(None)
    for child in jvm.items(node.children()):
        yield from _uses(child, by_id, limit)


def _use(node: Node, leaf: Leaf, above: list[Node], limit: int | None) -> _Use:
    keys = Named(node.output()).order
    fields = {}
    for key, scanned in zip(keys, leaf.columns, strict=True):
        if scanned.column and scanned.form is Form.VALUE:
            fields[key] = scanned.column.field
    top = above[0] if above else node
    used = set(Named(top.output()))
    filters: list[str] = []
    for step in reversed(above):
        used |= references(step)
        if step.nodeName() == "Filter":
            pushed, is_whole = _pushed_down(step, fields)
            filters += pushed
            if not is_whole:
                limit = None
    positions = {position for position, key in enumerate(keys) if key in used}
    return _Use(positions, filters, limit)


def _pushed_down(step: Node, fields: Mapping[int, pa.Field]) -> tuple[list[str], bool]:
    """Returns the terms of a Filter that Lance can apply, and whether those are all of its terms."""
    # Dropping rows below `rand()` or an id generator would change what it gives to the other rows.
    if not step.deterministic():
        return [], False
    terms = operands(step.condition(), "And")
    texts = [lance_filter(term, fields) for term in terms[:MOST_TERMS]]
    pushed = [text for text in texts if text]
    return pushed, len(pushed) == len(terms)


def _scan_node(spark: SparkSession, node: Node, leaf: Leaf, positions: list[int], scan: BuiltScan) -> Node:
    attributes = node.output()
    failures = dict[object, Node]()
    # The scan has one column even if the plan needs none, because Arrow batches carry no bare row count.
    if positions:
        read = picked(attributes, positions)
    else:
        read = jvm.analyzed(scan.frame).output()
    unread = {}
    for position in set(range(len(leaf.columns))).difference(positions):
        attribute = attributes.apply(position)
        kind = leaf.columns[position].type
        if kind not in failures:
            failures[kind] = _failure(attribute.dataType())
        unread[position] = jvm.alias(failures[kind], attribute.name(), attribute.exprId())
    rows = leaves.logical_rdd(
        spark, read, scan.frame._jdf.queryExecution().toRdd(), scan.size, scan.partitioning
    )
    return jvm.project(edited(attributes, unread), rows)


def _failure(data_type: Node) -> Node:
    """Stands for a column that is not read. The optimiser prunes it. If it did not, an error is better than a null."""
    message = jvm.literal("Late fetch did not expect the plan to read this column")
    return jvm.expression("Cast", jvm.expression("RaiseError", message), data_type, jvm.option("UTC"))
