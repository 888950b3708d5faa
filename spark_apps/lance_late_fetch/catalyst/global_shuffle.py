"""Has a query that only shuffles a table sort straight into the tasks that write.

    Sort [xxhash64(id, 42)]    →    Sort [xxhash64(id, 42)] within each partition
                                    +- RepartitionByExpression [xxhash64(id, 42)], tasks

Such a query keeps its number of rows, and a hash spreads them evenly. So they need not be counted and dealt out again.
"""

from pyspark.sql import DataFrame

from lance_late_fetch.catalyst import jvm

_KEEP_ALL_ROWS = ("Project", "SubqueryAlias", "View", "LogicalRDD")
_SPREAD_EVENLY = ("XxHash64", "Murmur3Hash")


def shuffled_into(light: DataFrame, tasks: int) -> DataFrame | None:
    """Returns None for any other query."""
    plan = jvm.analyzed(light)
    others = [node for node in jvm.nodes(plan) if node.nodeName() not in _KEEP_ALL_ROWS]
    if [node.nodeName() for node in others] != ["Sort"]:
        return None
    (sort,) = others
    if not getattr(sort, "global")() or sort.order().head().child().nodeName() not in _SPREAD_EVENLY:
        return None
    ranges = jvm.new("plans.logical.RepartitionByExpression", sort.order(), sort.child(), jvm.option(tasks))
    within_tasks = jvm.copy(sort, {1: False}).withNewChildren(jvm.seq([ranges]))
    return jvm.frame_of(light.sparkSession, plan.transformUp(jvm.scala_map([(sort, within_tasks)])))
