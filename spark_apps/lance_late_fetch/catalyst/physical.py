"""What Spark's physical plan says about a job."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from lance_late_fetch.catalyst import jvm
from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.reading.survey import HEAVY_BYTES

# TakeOrderedAndProject and CollectLimit shuffle too, without an exchange in the plan.
_MOVES_ROWS = ("Exchange", "BroadcastExchange", "TakeOrderedAndProject", "CollectLimit")
_CAN_BE_LARGE = ("string", "binary", "array", "map", "struct", "variant")
#: These give a digest or a part of a value. Any other function that gives a large type may hold all of it.
_EXTRACTS = {
    *("Md5", "Sha1", "Sha2", "RegExpExtract", "GetJsonObject", "GetStructField", "GetArrayItem"),
    *("GetMapValue", "ElementAt"),
}


@dataclass(frozen=True)
class Physical:
    #: Keys of the scanned attributes whose values cross a shuffle or a broadcast, with where.
    moved: dict[int, str]
    has_shuffle: bool
    #: Whether rows also come from elsewhere than Lance.
    has_other_inputs: bool
    joins: list[str]
    #: The schemas of the Parquet scans that are not vectorised.
    row_by_row: list[StructType]


def inspect(frame: DataFrame) -> Physical:
    moved: dict[int, str] = {}
    kinds, row_by_row = [], []
    #: An attribute that holds scanned values, as they are or inside a larger value → the scanned ones.
    holds: dict[int, set[int]] = {}

    def held(expressions: Iterable[Node]) -> set[int]:
        found: set[int] = set()
        for expression in expressions:
            if expression.nodeName() == "AttributeReference":
                found |= holds.get(key := jvm.key(expression), {key})
            elif _keeps_value(expression):
                found |= held(jvm.items(expression.children()))
        return found

    for node in _bottom_up(frame._jdf.queryExecution().executedPlan()):
        kinds.append(kind := node.nodeName())
        if kind.lower().startswith("scan parquet") and not node.supportsColumnar():
            row_by_row.append(StructType.fromJson(json.loads(node.schema().json())))
        if kind in _MOVES_ROWS:
            for key in held(jvm.items(node.children().head().output())):
                moved.setdefault(key, node.simpleString(8))
        else:
            for attribute, inputs in _made_from(node, kind):
                if _can_be_large(attribute):
                    holds[jvm.key(attribute)] = held(inputs)
    others = any(
        kind.lower().startswith(("scan parquet", "range", "scan in-memory", "inmemory")) for kind in kinds
    )
    has_shuffle = any(kind in _MOVES_ROWS and kind != "BroadcastExchange" for kind in kinds)
    return Physical(
        moved, has_shuffle, others, [kind for kind in kinds if kind.endswith(("Join", "Product"))], row_by_row
    )


def count(frame: DataFrame) -> int:
    """Unlike `DataFrame.count`, needs no shuffle and no generated code."""
    return int(frame.select()._jdf.queryExecution().toRdd().count())


def _made_from(node: Node, kind: str) -> Iterator[tuple[Node, Sequence[Node]]]:
    """The attributes that a node makes, each with the expressions that fill it."""
    if kind in ("Union", "Expand"):
        rows = (
            [c.output() for c in jvm.items(node.children())]
            if kind == "Union"
            else jvm.items(node.projections())
        )
        yield from zip(jvm.items(node.output()), zip(*map(jvm.items, rows), strict=True), strict=True)
    elif kind == "Generate":
        yield from (
            (made, jvm.items(node.generator().children())) for made in jvm.items(node.generatorOutput())
        )
    else:
        if kind.endswith("Aggregate"):
            for call in jvm.items(node.aggregateExpressions()):
                function = call.aggregateFunction()
                for made in (call.resultAttribute(), *jvm.items(function.inputAggBufferAttributes())):
                    yield made, jvm.items(function.children())
        if kind in ("Project", "Window") or kind.endswith("Aggregate"):
            yield from ((e, [e.child()]) for e in jvm.items(node.expressions()) if e.nodeName() == "Alias")


def _can_be_large(expression: Node) -> bool:
    is_typed = expression.nodeName() != "WindowSpecDefinition"
    return is_typed and bool(expression.dataType().typeName().startswith(_CAN_BE_LARGE))


def _keeps_value(expression: Node) -> bool:
    kind = expression.nodeName()
    if kind == "Substring" and (length := expression.len()).nodeName() == "Literal":
        return bool((length.value() or 0) > HEAVY_BYTES)
    return kind not in _EXTRACTS and _can_be_large(expression)


def _bottom_up(node: Node) -> Iterator[Node]:
    if node.nodeName() == "AdaptiveSparkPlan":
        node = node.executedPlan()
    for child in (*jvm.items(node.children()), *jvm.items(node.subqueries())):
        yield from _bottom_up(child)
    yield node
