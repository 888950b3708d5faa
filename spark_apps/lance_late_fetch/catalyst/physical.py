"""What Spark's physical plan says about a job: above all, which heavy values cross a shuffle."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from lance_late_fetch.catalyst import jvm
from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.catalyst.partitioning import shuffle_key
from lance_late_fetch.catalyst.sequences import Named, matching, reader_of
from lance_late_fetch.reading.survey import HEAVY_BYTES

# TakeOrderedAndProject and CollectLimit shuffle too, without an exchange in the plan.
_MOVES_ROWS = ("Exchange", "BroadcastExchange", "TakeOrderedAndProject", "CollectLimit")
#: These are known to leave each row in its task. So are the joins, aggregates and Python functions.
_KEEPS_ROWS = {
    *("Project", "Filter", "Sort", "Window", "WindowGroupLimit"),
    *("Generate", "Expand", "Union", "Sample", "Coalesce"),
    *("LocalLimit", "GlobalLimit", "InputAdapter", "ColumnarToRow", "RowToColumnar", "CollectMetrics"),
    *("Subquery", "SubqueryBroadcast", "SubqueryAdaptiveBroadcast"),
}
_KEEPS_ROWS_IF_ENDING = ("Join", "Product", "Aggregate", "Python", "InArrow", "InPandas")
#: How the names of the leaves that are no Lance scans start, in lower case.
_OTHER_INPUTS = ("scan parquet", "range", "scan in-memory", "inmemory")
_CAN_BE_LARGE = ("string", "binary", "array", "map", "struct", "variant")
#: These give a digest or a part of a value. Any other function that gives a large type may hold all of it.
_EXTRACTS = {
    *("Md5", "Sha1", "Sha2", "RegExpExtract", "GetJsonObject", "GetStructField", "GetArrayItem"),
    *("GetMapValue", "ElementAt"),
}

#: Attributes that a node makes, each with the expressions that fill it.
_Made = Iterator[tuple[Node, Sequence[Node]]]


@dataclass
class Physical:
    #: The keys of the heavy attributes whose values cross a shuffle or a broadcast, with where.
    moved: dict[int, str] = field(default_factory=dict)
    #: Those whose values enter a kind of node that is not known here, with its name.
    unknown: dict[int, str] = field(default_factory=dict)
    #: Those whose values enter a DataFrame's Python step, such as MapInPandas, with its name.
    in_python: dict[int, str] = field(default_factory=dict)
    has_shuffle: bool = False
    #: Whether rows also come from elsewhere than Lance.
    has_other_inputs: bool = False
    #: For each shuffle by plain attributes, their keys.
    shuffle_keys: list[list[int]] = field(default_factory=list)
    joins: list[str] = field(default_factory=list)
    #: The schemas of the Parquet scans that are not vectorised.
    row_by_row: list[StructType] = field(default_factory=list)


def inspect(frame: DataFrame, heavy_keys: Collection[int]) -> Physical:
    """Follows the values of the scanned attributes `heavy_keys` through the physical plan."""
    facts = Physical()
    values = _HeavyValues(heavy_keys)
    for node in _bottom_up(frame._jdf.queryExecution().executedPlan()):
        kind = node.nodeName()
        _note_node(facts, node, kind)
        entering = values.entering(node)
        if entering:
            _note_heavy_values(facts, node, kind, entering)
            values.follow(node, kind)
    return facts


def _note_node(facts: Physical, node: Node, kind: str) -> None:
    if kind.lower().startswith("scan parquet") and not node.supportsColumnar():
        facts.row_by_row.append(StructType.fromJson(json.loads(node.schema().json())))
    if kind.endswith(("Join", "Product")):
        facts.joins.append(kind)
    if kind.lower().startswith(_OTHER_INPUTS):
        facts.has_other_inputs = True
    if kind in _MOVES_ROWS and kind != "BroadcastExchange":
        facts.has_shuffle = True
    if kind == "Exchange" and (key := shuffle_key(node)):
        facts.shuffle_keys.append(key)


def _note_heavy_values(facts: Physical, node: Node, kind: str, entering: set[int]) -> None:
    if kind in _MOVES_ROWS:
        where = node.simpleString(8)
        for key in entering:
            facts.moved.setdefault(key, where)
    elif not _keeps_rows(kind):
        facts.unknown |= dict.fromkeys(entering, kind)
    if kind.endswith(("InArrow", "InPandas")):
        facts.in_python |= dict.fromkeys(entering, kind)


def _keeps_rows(kind: str) -> bool:
    return kind in _KEEPS_ROWS or kind.startswith("WholeStageCodegen") or kind.endswith(_KEEPS_ROWS_IF_ENDING)


def count(frame: DataFrame) -> int:
    """Counts rows. Unlike `DataFrame.count`, it needs no shuffle and no generated code."""
    return int(frame.select()._jdf.queryExecution().toRdd().count())


class _HeavyValues:
    def __init__(self, keys: Collection[int]) -> None:
        #: An attribute that holds heavy values, as they are or inside a larger value → the scanned attributes.
        self._holds = {key: {key} for key in keys}
        #: Those attributes themselves, as far as the current node can read them.
        self._holders: list[Node] = []

    def entering(self, node: Node) -> set[int]:
        """Returns the heavy attributes whose values a node gets from its children."""
        outputs = []
        if self._holds:
            outputs = [Named(child.output()) for child in jvm.items(node.children())]
        holders = {key: output[key] for output in outputs for key in output if key in self._holds}
        self._holders = list(holders.values())
        return {held for key in holders for held in self._holds[key]}

    def follow(self, node: Node, kind: str) -> None:
        """Notes which of the attributes that a node makes hold heavy values."""
        for attribute, inputs in self._made_from(node, kind):
            if _can_be_large(attribute) and (held := self._held_by(inputs)):
                self._holds.setdefault(jvm.key(attribute), set()).update(held)
                self._holders.append(attribute)

    def _held_by(self, expressions: Iterable[Node]) -> set[int]:
        found: set[int] = set()
        for expression in expressions:
            if expression.nodeName() == "AttributeReference":
                found |= self._holds.get(jvm.key(expression), set())
            elif _keeps_value(expression):
                found |= self._held_by(self._reading(expression.children()).values())
        return found

    def _reading(self, expressions: Node) -> dict[int, Node]:
        """Returns the expressions that read a heavy value, by position."""
        positions = matching(expressions, reader_of(self._holders))
        return {position: expressions.apply(position) for position in positions}

    def _made_from(self, node: Node, kind: str) -> _Made:
        """Yields the attributes that a node may make from heavy values.

        It must stay lazy: `follow` notes each attribute before the next is sought, which may be made from it.
        """
        if kind == "Union":
            yield from self._by_position(node, [child.output() for child in jvm.items(node.children())])
        elif kind == "Expand":
            yield from self._by_position(node, jvm.items(node.projections()))
        elif kind in ("Project", "Window"):
            yield from self._aliases(node)
        elif kind.endswith("Aggregate"):
            yield from _aggregated(node)
            yield from self._aliases(node)
        elif kind == "Generate":
            yield from _generated(node)
        elif kind.endswith("EvalPython"):
            yield from _results_of_functions(node)
        else:
            yield from self._from_all_that_it_reads(node)

    def _by_position(self, node: Node, rows: Sequence[Node]) -> _Made:
        """Each of the `rows` has one expression for each of the node's attributes."""
        output = node.output()
        for row in rows:
            for position, value in self._reading(row).items():
                yield output.apply(position), [value]

    def _aliases(self, node: Node) -> _Made:
        for expression in self._reading(node.expressions()).values():
            if expression.nodeName() == "Alias":
                yield expression, [expression.child()]

    def _from_all_that_it_reads(self, node: Node) -> _Made:
        """For a node such as mapInPandas, whose new attributes may hold anything that it reads."""
        read = list(self._reading(node.references().toSeq()).values())
        if not read:
            return
        output = Named(node.output())
        given = {key for child in jvm.items(node.children()) for key in Named(child.output())}
        for key in output.keys() - given:
            yield output[key], read


def _aggregated(node: Node) -> _Made:
    for call in jvm.items(node.aggregateExpressions()):
        function = call.aggregateFunction()
        for made in (call.resultAttribute(), *jvm.items(function.inputAggBufferAttributes())):
            yield made, jvm.items(function.children())


def _generated(node: Node) -> _Made:
    for made in jvm.items(node.generatorOutput()):
        yield made, jvm.items(node.generator().children())


def _results_of_functions(node: Node) -> _Made:
    for made, call in zip(jvm.items(node.resultAttrs()), jvm.items(node.udfs()), strict=True):
        yield made, jvm.items(call.children())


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
