"""Declares a scan's buckets to Catalyst, and finds out from the physical plan what they have spared.

    SortMergeJoin [k]                          SortMergeJoin [k]
    +- Sort [k]                           →    +- Scan, hashpartitioning(k, 64), [k ASC]
       +- Exchange hashpartitioning(k)
          +- Scan

Spark believes the declaration. A row in another partition, or out of order, is silently lost from a join.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pyspark.sql import DataFrame

from lance_late_fetch.catalyst import jvm
from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.catalyst.sequences import Named


class Partitioning(NamedTuple):
    """Partition `n` has the rows with `pmod(hash(key), buckets) = n`."""

    #: The positions of the key among the scan's columns.
    key: Sequence[int]
    buckets: int
    is_sorted: bool


def declared(partitioning: Partitioning | None, attributes: Node) -> tuple[Node, Node]:
    """Returns a leaf's `outputPartitioning` and `outputOrdering`."""
    if partitioning is None:
        return jvm.new("plans.physical.UnknownPartitioning", 0), jvm.seq([])
    key = [attributes.apply(position) for position in partitioning.key]
    by_hash = jvm.new("plans.physical.HashPartitioning", jvm.seq(key), partitioning.buckets)
    if not partitioning.is_sorted:
        return by_hash, jvm.seq([])
    ascending = jvm.scala_object("expressions.Ascending")
    nulls_first = jvm.scala_object("expressions.NullsFirst")
    order = [jvm.expression("SortOrder", part, ascending, nulls_first, jvm.seq([])) for part in key]
    return by_hash, jvm.seq(order)


def scans_spared_a_shuffle(frame: DataFrame) -> set[int]:
    """Returns the RDD ids of the scans that reach a join, a grouping or a window without an exchange."""
    spared: set[int] = set()

    def unmoved_in(node: Node) -> set[int]:
        kind = node.nodeName()
        if kind == "AdaptiveSparkPlan":
            return unmoved_in(node.executedPlan())
        for subquery in jvm.items(node.subqueries()):
            unmoved_in(subquery)
        if kind.startswith("Scan ExistingRDD"):
            return {node.rdd().id()}
        unmoved = set()
        for at, child in enumerate(jvm.items(node.children())):
            scans = unmoved_in(child)
            if scans and _needs_clusters(node, at):
                spared.update(scans)
            unmoved |= scans
        if kind.endswith("Exchange"):
            return set()
        return unmoved

    unmoved_in(frame._jdf.queryExecution().executedPlan())
    return spared


def shuffle_key(exchange: Node) -> list[int]:
    """Returns the attributes by which Spark itself has chosen to hash. Empty for any other shuffle."""
    partitioning = exchange.outputPartitioning()
    is_required = exchange.shuffleOrigin().toString() == "ENSURE_REQUIREMENTS"
    if not (is_required and jvm.is_a(partitioning, "plans.physical.HashPartitioning")):
        return []
    parts = partitioning.expressions()
    if any(part.nodeName() != "AttributeReference" for part in jvm.items(parts)):
        return []
    return Named(parts).order


def _needs_clusters(node: Node, child: int) -> bool:
    return jvm.is_a(node.requiredChildDistribution().apply(child), "plans.physical.ClusteredDistribution")
