"""What Spark's physical plan and its metrics say about a job."""

from collections.abc import Iterator
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession

from lance_late_fetch.catalyst import jvm
from lance_late_fetch.catalyst.jvm import Node

# TakeOrderedAndProject and CollectLimit shuffle too, without an exchange in the plan.
_MOVES_ROWS = ("Exchange", "BroadcastExchange", "TakeOrderedAndProject", "CollectLimit")
_CAN_BE_LARGE = ("string", "binary", "array", "map", "struct", "variant")
_KEEPS_VALUE = {
    *(
        "AttributeReference",
        "Cast",
        "Coalesce",
        "If",
        "CaseWhen",
        "CreateNamedStruct",
        "CreateArray",
        "Concat",
    ),
    *("Lower", "Upper", "StringTrim", "StringReplace", "RegExpReplace", "KnownFloatingPointNormalized"),
}


@dataclass(frozen=True)
class Physical:
    #: Keys of the scanned attributes whose values cross a shuffle or a broadcast, with where.
    moved: dict[int, str]
    has_shuffle: bool
    joins: list[str]


def inspect(frame: DataFrame) -> Physical:
    moved: dict[int, str] = {}
    kinds = []
    #: An attribute that holds scanned values, as they are or inside a larger value → the scanned ones.
    holds: dict[int, set[int]] = {}

    def held(attributes: Node) -> set[int]:
        return set().union(*(holds.get(key, {key}) for key in map(jvm.key, jvm.items(attributes))))

    for node in _bottom_up(frame._jdf.queryExecution().executedPlan()):
        kinds.append(kind := node.nodeName())
        if kind in _MOVES_ROWS:
            for key in held(jvm.items(node.children())[0].output()):
                moved.setdefault(key, node.simpleString(8))
        elif kind == "Union":
            columns = zip(*(jvm.items(child.output()) for child in jvm.items(node.children())), strict=True)
            for output, inputs in zip(jvm.items(node.output()), columns, strict=True):
                holds[jvm.key(output)] = held(jvm.seq(inputs))
        elif kind == "Project":
            for column in jvm.items(node.projectList()):
                if column.nodeName() == "Alias" and _keeps_value(column.child()):
                    holds[jvm.key(column)] = held(column.references().toSeq())
        elif kind.endswith("Aggregate"):
            for call in jvm.items(node.aggregateExpressions()):
                function = call.aggregateFunction()
                for buffer in jvm.items(function.inputAggBufferAttributes()):
                    if buffer.dataType().typeName().startswith(_CAN_BE_LARGE):
                        holds[jvm.key(buffer)] = held(function.references().toSeq())
    has_shuffle = any(kind in _MOVES_ROWS and kind != "BroadcastExchange" for kind in kinds)
    return Physical(moved, has_shuffle, [kind for kind in kinds if kind.endswith(("Join", "Product"))])


def _keeps_value(expression: Node) -> bool:
    return expression.nodeName() in _KEEPS_VALUE and expression.dataType().typeName().startswith(
        _CAN_BE_LARGE
    )


def _bottom_up(node: Node) -> Iterator[Node]:
    if node.nodeName() == "AdaptiveSparkPlan":
        node = node.executedPlan()
    for child in (*jvm.items(node.children()), *jvm.items(node.subqueries())):
        yield from _bottom_up(child)
    yield node


@dataclass(frozen=True)
class Stage:
    name: str
    tasks: int
    shuffle_bytes: int
    spilled_bytes: int


def stages(spark: SparkSession, job_group: str) -> list[Stage]:
    """Spark's own figures for the stages that ran in a job group."""
    context, tracker = spark.sparkContext._jsc.sc(), spark.sparkContext.statusTracker()
    context.listenerBus().waitUntilEmpty()
    jobs = filter(None, map(tracker.getJobInfo, tracker.getJobIdsForGroup(job_group)))
    found = []
    for stage_id in sorted({stage_id for job in jobs for stage_id in job.stageIds}):
        data = context.statusStore().lastStageAttempt(stage_id) if tracker.getStageInfo(stage_id) else None
        if data is not None and data.numCompleteTasks():
            name = data.description().get() if data.description().isDefined() else data.name()
            found.append(
                Stage(name, data.numCompleteTasks(), data.shuffleWriteBytes(), data.diskBytesSpilled())
            )
    return found
