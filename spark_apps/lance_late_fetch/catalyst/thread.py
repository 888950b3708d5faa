"""Carries row addresses up an analysed plan, beside the columns that they stand for.

Adding a column to a projection cannot change a query's rows. Once the top asks for the address in place
of a heavy column, Catalyst's own pruning drops that column after its last real use. A node that is not
known here gets its children's original columns, which is always right, only not late.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from pyspark.sql import SparkSession

from lance_late_fetch.catalyst import jvm, leaves
from lance_late_fetch.catalyst.aggregate import thread_aggregate
from lance_late_fetch.catalyst.hoist import Hoister
from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.catalyst.leaves import Leaf
from lance_late_fetch.catalyst.lineage import NOTHING, Derivation, Lineage, Threaded, Wanted
from lance_late_fetch.catalyst.union import thread_union
from lance_late_fetch.reading.scan import Form, ScanColumn
from lance_late_fetch.reading.source import Source

# These output their children's columns, and read a column only where an expression names it.
_TRANSPARENT = {
    *("Filter", "Sort", "GlobalLimit", "LocalLimit", "Offset", "Join", "Window", "Generate", "Sample"),
    *("Repartition", "RepartitionByExpression", "RebalancePartitions", "ResolvedHint", "LateralJoin"),
}
_PADDED_SIDES = {"LEFT OUTER": {1}, "RIGHT OUTER": {0}, "FULL OUTER": {0, 1}}


def thread(spark: SparkSession, plan: Node, sources: Mapping[int, Source]) -> tuple[Threaded, list[Leaf]]:
    """`sources` has each source under the id of its stand-in."""
    wanted: Wanted = {}
    walk = _Walk(spark, sources, wanted)
    threaded = walk.visit(plan, NOTHING)
    if wanted:  # the first walk found which functions to compute at the scans
        walk = _Walk(spark, sources, wanted)
        threaded = walk.visit(plan, NOTHING)
    return threaded, walk.leaves


class _Walk:
    def __init__(self, spark: SparkSession, sources: Mapping[int, Source], wanted: Wanted) -> None:
        self._spark, self._sources, self._wanted = spark, sources, wanted
        self._provided = {column: set(derivations) for column, derivations in wanted.items()}
        self.leaves: list[Leaf] = []

    def visit(self, node: Node, outer: Threaded) -> Threaded:
        """`outer` is what the query around a correlated subquery offers to it."""
        kind = node.nodeName()
        if source := leaves.source_at(node, self._sources):
            return self._leaf(node, source)
        originals = jvm.items(node.children())
        children = [self.visit(child, outer) for child in originals]
        if kind in ("View", "SubqueryAlias", "PipeOperator"):
            return children[0]
        if kind == "Project":
            return self._project(node, children[0], self._hoister(children, outer))
        if kind == "Union":
            return thread_union(node, originals, children)
        if kind in ("Aggregate", "Distinct", "Deduplicate"):
            return thread_aggregate(node, children[0], self._hoister(children, outer))
        if kind in _TRANSPARENT:
            return self._transparent(node, kind, children, self._hoister(children, outer))
        plans = [_restored(child, original) for child, original in zip(children, originals, strict=True)]
        if kind == "WithCTE":  # its last child is the query, and the others are definitions
            return replace(children[-1], plan=node.withNewChildren(jvm.seq([*plans[:-1], children[-1].plan])))
        plan = _rewritten(node, self._hoister([], NOTHING).rewrite) if jvm.items(node.subqueries()) else node
        return Threaded.of(plan.withNewChildren(jvm.seq(plans)), {})

    def _leaf(self, node: Node, source: Source) -> Threaded:
        leaf = Leaf(source, None, leaves.source_columns(source), jvm.items(node.output()))
        values = list(zip(source.columns.values(), leaf.attributes, strict=False))
        # A stand-in may show the address too.
        leaf.columns += [ScanColumn(Form.ADDRESS)] * (len(leaf.attributes) - len(values))

        def scanned(column: ScanColumn, name: str) -> int:
            leaf.columns.append(column)
            leaf.attributes.append(jvm.attribute(name, leaves.spark_data_type(column.type)))
            return jvm.key(leaf.attributes[-1])

        address = scanned(ScanColumn(Form.ADDRESS), "_rowaddr")
        computed: list[Node] = []
        lineage = {}
        for column, value in values:
            derived: dict[Derivation, int] = {}
            for derivation in self._provided.get((source.name, column.name), ()):
                if derivation.form is not None:
                    name = f"{derivation.form.value}({column.name})"
                    derived[derivation] = scanned(ScanColumn(derivation.form, column), name)
                elif derivation.build is not None:
                    computed.append(jvm.alias(derivation.build(value), f"f({column.name})"))
                    derived[derivation] = jvm.key(computed[-1])
            lineage[jvm.key(value)] = Lineage(((column, address),), derived)
        leaf.node = leaves.unbound_leaf(self._spark, leaf.attributes)
        self.leaves.append(leaf)
        return Threaded.of(
            jvm.project([*leaf.attributes, *computed], leaf.node) if computed else leaf.node, lineage
        )

    def _project(self, node: Node, child: Threaded, hoister: Hoister) -> Threaded:
        columns, lineage = [], {}
        for column in jvm.items(node.projectList()):
            inner = jvm.unaliased(column)
            if inner.nodeName() == "AttributeReference":
                if known := child.lineage.get(jvm.key(inner)):
                    lineage[jvm.key(column)] = known
            elif _is_null(inner, child):
                lineage[jvm.key(column)] = Lineage((), padded=True)
            else:
                column = hoister.rewrite(column)
            columns.append(column)
        companions = dict.fromkeys(key for known in lineage.values() for key in known.companions)
        return Threaded.of(
            jvm.project([*columns, *(child.output[key] for key in companions)], child.plan), lineage
        )

    def _transparent(self, node: Node, kind: str, children: list[Threaded], hoister: Hoister) -> Threaded:
        padded = _PADDED_SIDES.get(node.joinType().sql(), set()) if kind == "Join" else set()
        lineage = {
            key: replace(known, padded=True) if side in padded else known
            for side, child in enumerate(children)
            for key, known in child.lineage.items()
        }
        if kind == "Window" and any(map(_has_range_bound, jvm.items(node.windowExpressions()))):
            hoister = hoister.without_columns()  # the sort key must stay a type that can be added to
        elif kind == "Window":
            node = jvm.copy(node, {1: jvm.seq(map(hoister.exact, jvm.items(node.partitionSpec())))})
        plan = _rewritten(node, hoister.rewrite).withNewChildren(jvm.seq(child.plan for child in children))
        return Threaded.of(plan, lineage)

    def _hoister(self, children: list[Threaded], outer: Threaded) -> Hoister:
        visible = Threaded(
            None,
            {key: value for part in (outer, *children) for key, value in part.output.items()},
            {key: value for part in (outer, *children) for key, value in part.lineage.items()},
        )
        return Hoister(visible, self._wanted, self._subquery)

    def _subquery(self, expression: Node, outer: Threaded) -> Node:
        plan = _restored(self.visit(expression.plan(), outer), expression.plan())
        references = jvm.catalyst("expressions.SubExprUtils").getOuterReferences(plan)
        return jvm.copy(expression, {0: plan, 1: references})


def _restored(threaded: Threaded, original: Node) -> Node:
    if threaded.plan.output().size() == original.output().size():
        return threaded.plan
    return jvm.project(jvm.items(original.output()), threaded.plan)


def _rewritten(node: Node, rewrite: Callable[[Node], Node]) -> Node:
    pairs = [(old, new) for old in jvm.items(node.expressions()) if (new := rewrite(old)) is not old]
    return node.transformExpressionsDown(jvm.scala_map(pairs)) if pairs else node


def _has_range_bound(expression: Node) -> bool:
    if expression.nodeName() == "SpecifiedWindowFrame":
        return bool(expression.frameType().sql() == "RANGE" and expression.isValueBound())
    return any(map(_has_range_bound, jvm.items(expression.children())))


def _is_null(expression: Node, child: Threaded) -> bool:
    kind = expression.nodeName()
    if kind == "AttributeReference":
        known = child.lineage.get(jvm.key(expression))
        return known is not None and not known.origins
    return (
        _is_null(expression.child(), child)
        if kind == "Cast"
        else kind == "Literal" and expression.value() is None
    )
