"""Has a window over text sort by a hash first.

    PARTITION BY url    →    PARTITION BY hash(url), url

The partitions are the same. But Spark sorts by the first 8 bytes of the first key, and reads the rows themselves
only for a tie. Those bytes are the same in most URLs and paths.
"""

from lance_late_fetch.catalyst import jvm
from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.catalyst.sequences import edited

#: These may share a shuffle or a sort with the window, which the hash would prevent.
_MAY_SHARE = (
    "JOIN",
    "AGGREGATE",
    "DISTINCT_LIKE",
    "EXCEPT",
    "INTERSECT",
    "PLAN_EXPRESSION",
    "REPARTITION_OPERATION",
)
#: A string with a collation has another name.
_TYPES = ("StringType", "BinaryType")
_SEED = 42


def with_hashed_window(plan: Node) -> Node:
    if not jvm.has_pattern(plan, "WINDOW") or any(jvm.has_pattern(plan, each) for each in _MAY_SHARE):
        return plan
    if any(map(_is_sorted_scan, jvm.leaves(plan))):
        return plan
    windows = [node for node in jvm.nodes(plan) if node.nodeName() == "Window"]
    if len(windows) != 1:
        return plan
    (window,) = windows
    keys = jvm.items(window.partitionSpec())
    if not keys or keys[0].dataType().toString() not in _TYPES or not keys[0].deterministic():
        return plan
    hashed = jvm.alias(jvm.expression("Murmur3Hash", jvm.seq(keys[:1]), _SEED), "partition_hash")
    rows = jvm.project(edited(window.child().output(), {}, [hashed]), window.child())
    by_hash = jvm.copy(window, {1: jvm.seq([hashed.toAttribute(), *keys])}).withNewChildren(jvm.seq([rows]))
    return plan.transformUp(jvm.scala_map([(window, jvm.project(window.output(), by_hash))]))


def _is_sorted_scan(leaf: Node) -> bool:
    return bool(leaf.nodeName() == "LogicalRDD" and leaf.outputOrdering().nonEmpty())
