"""Threads an aggregation. A function that picks one row's value can pick that row's address instead."""

from collections.abc import Callable
from dataclasses import replace

from lance_late_fetch.arrow.types import is_normalised_as_key
from lance_late_fetch.catalyst import jvm
from lance_late_fetch.catalyst.hoist import Hoister
from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.catalyst.lineage import Lineage, Threaded

_BY_ANOTHER = {"MaxBy", "MinBy"}
_BY_ITSELF = {"Max": "MaxBy", "Min": "MinBy"}
_ANY_ROW = {"First", "Last", "AnyValue"}

#: Applies an aggregate function to another attribute of the same row.
Pick = Callable[[Node], Node]


def thread_aggregate(node: Node, child: Threaded, hoister: Hoister) -> Threaded:
    keys, results = _as_aggregate(node)
    groups = [(key, hoister.exact(key)) for key in keys]
    added: list[Node] = []
    columns, lineage = [], {}
    for result in results:
        inner = jvm.unaliased(result)
        picked = _picked(inner, child, hoister)
        is_key = any(new is old and old.semanticEquals(inner) for old, new in groups)
        if picked is None or (is_key and _is_normalised(child.lineage[jvm.key(picked[0])])):
            columns.append(_over_groups(result, groups, hoister))
            continue
        value, pick, may_find_no_row = picked
        known = child.lineage[jvm.key(value)]
        companions = {
            key: jvm.alias(pick(child.output[key]), child.output[key].name()) for key in known.companions
        }
        added += companions.values()
        padded = known.padded or may_find_no_row or not keys
        lineage[jvm.key(result)] = _through(replace(known, padded=padded), companions)
        columns.append(result if is_key else jvm.alias(pick(value), result.name(), result.exprId()))
    grouping, outputs = jvm.seq(new for _, new in groups), jvm.seq([*columns, *added])
    return Threaded.of(jvm.new("plans.logical.Aggregate", grouping, outputs, child.plan), lineage)


def _as_aggregate(node: Node) -> tuple[list[Node], list[Node]]:
    kind = node.nodeName()
    if kind == "Aggregate":
        return jvm.items(node.groupingExpressions()), jvm.items(node.aggregateExpressions())
    output = jvm.items(node.output())
    if kind == "Distinct":
        return output, output
    keys = jvm.items(node.keys())
    grouped = {jvm.key(key) for key in keys}
    results = [a if jvm.key(a) in grouped else jvm.alias(_first(a), a.name(), a.exprId()) for a in output]
    return keys or [jvm.literal("all rows")], results


def _picked(expression: Node, child: Threaded, hoister: Hoister) -> tuple[Node, Pick, bool] | None:
    """If this is some row's source column: the column, how the row is picked, and whether none may be."""

    def is_tracked(value: Node) -> bool:
        return value.nodeName() == "AttributeReference" and jvm.key(value) in child.lineage

    if is_tracked(expression):  # a grouping key
        return expression, _first, False
    if expression.nodeName() != "AggregateExpression" or expression.isDistinct():
        return None
    function, *filters = jvm.items(expression.children())
    kind, arguments = function.nodeName(), jvm.items(function.children())
    if not arguments or not is_tracked(arguments[0]) or not expression.deterministic():
        return None
    value = arguments[0]
    condition = jvm.option(hoister.rewrite(filters[0]) if filters else None)

    def aggregated(call: Node) -> Node:
        return call.toAggregateExpression(False, condition)

    if kind in _BY_ANOTHER or (kind in _BY_ITSELF and hoister.is_nanosecond(value)):
        order, name = hoister.exact(arguments[-1]), f"aggregate.{_BY_ITSELF.get(kind, kind)}"
        return value, lambda other: aggregated(jvm.expression(name, other, order)), True
    if kind in _ANY_ROW and not function.ignoreNulls():
        return value, lambda other: aggregated(function.withNewChildren(jvm.seq([other]))), bool(filters)
    return None


def _is_normalised(key: Lineage) -> bool:
    """The result then has Spark's form of the key, which may be that of no source row."""
    return any(column.by_address and is_normalised_as_key(column.field) for column in key.columns)


def _first(value: Node) -> Node:
    return jvm.expression("aggregate.First", value, False).toAggregateExpression()


def _through(known: Lineage, companions: dict[int, Node]) -> Lineage:
    return known.renamed(lambda key: jvm.key(companions[key]))


def _over_groups(expression: Node, groups: list[tuple[Node, Node]], hoister: Hoister) -> Node:
    """Outside its aggregate functions, a result may use only the grouping keys, as they now are."""
    if expression.nodeName() == "AggregateExpression":
        return hoister.rewrite(expression)
    for old, new in groups:
        if old.semanticEquals(expression):
            return _first(expression) if hoister.is_nanosecond(old) else new
    if jvm.is_a(expression, "expressions.SubqueryExpression"):
        return hoister.without_columns().rewrite(expression)
    children = jvm.items(expression.children())
    return jvm.with_children(expression, children, [_over_groups(c, groups, hoister) for c in children])
