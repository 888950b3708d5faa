"""Finds the source column behind a result column where no address can follow it, so that it keeps its type."""

from collections.abc import Mapping

from lance_late_fetch.catalyst import jvm, leaves
from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.reading.source import Column, Source


class _Computed(Exception):
    """Some of the column's values are not a source column's."""


def trace(plan: Node, position: int, sources: Mapping[int, Source]) -> tuple[Column, ...]:
    """The source columns whose values the plan's column holds unchanged. Empty if it is computed."""
    definitions: dict[int, Node] = {}

    def of_column(node: Node, index: int) -> list[Column]:
        kind, children = node.nodeName(), jvm.items(node.children())
        if source := leaves.source_at(node, sources):
            if index >= len(source.columns):
                raise _Computed
            return [list(source.columns.values())[index]]
        if kind == "WithCTE":
            definitions.update({definition.id(): definition for definition in children[:-1]})
            return of_column(children[-1], index)
        if kind == "CTERelationRef" and node.cteId() in definitions:
            return of_column(definitions[node.cteId()], index)
        if kind in ("Union", "Intersect", "Except"):
            return [
                c for child in children[: None if kind == "Union" else 1] for c in of_column(child, index)
            ]
        if kind == "Expand":
            return [c for row in jvm.items(node.projections()) for c in of_value(row.apply(index), children)]
        lists = {"Project": "projectList", "Aggregate": "aggregateExpressions"}
        return of_value(getattr(node, lists.get(kind, "output"))().apply(index), children)

    def of_value(expression: Node, children: list[Node]) -> list[Column]:
        expression = jvm.unaliased(expression)
        if expression.nodeName() == "Literal" and expression.value() is None:
            return []
        if expression.nodeName() == "Coalesce":  # as in FULL JOIN ... USING
            return [c for option in jvm.items(expression.children()) for c in of_value(option, children)]
        for child in children if expression.nodeName() == "AttributeReference" else ():
            keys = list(map(jvm.key, jvm.items(child.output())))
            if jvm.key(expression) in keys:
                return of_column(child, keys.index(jvm.key(expression)))
        raise _Computed

    try:
        return tuple(of_column(plan, position))
    except _Computed:
        return ()
