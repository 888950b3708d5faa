"""Carries addresses through a UNION ALL. Each table that its branches read gets an address column of its own.

Before:  SELECT html FROM a UNION ALL SELECT html FROM b
After:   SELECT html, _rowaddr, NULL FROM a UNION ALL SELECT html, NULL, _rowaddr FROM b
"""

from lance_late_fetch.catalyst import jvm
from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.catalyst.lineage import Lineage, Threaded
from lance_late_fetch.catalyst.sequences import Named, edited
from lance_late_fetch.reading.source import Column

#: An added column: for each branch, the key of the attribute that fills it, or None for null.
Slot = tuple[int | None, ...]


def thread_union(originals: list[Node], branches: list[Threaded]) -> Threaded:
    outputs = [Named(original.output()) for original in originals]
    width = len(outputs[0].order)
    slots: dict[Slot, int] = {}
    merged: dict[int, Lineage] = {}
    for position in range(width):
        known = [b.lineage.get(output.order[position]) for b, output in zip(branches, outputs, strict=True)]
        lineages = [lineage for lineage in known if lineage is not None]
        if len(lineages) == len(branches):
            merged[position] = _merge(lineages, slots)

    def filler(slot: Slot, side: int) -> Node:
        key = slot[side]
        some = next(branches[i].output[other] for i, other in enumerate(slot) if other is not None)
        return jvm.alias(
            jvm.null(some.dataType()) if key is None else branches[side].output[key], some.name()
        )

    plans = [
        jvm.project(edited(outputs[side].sequence, {}, (filler(slot, side) for slot in slots)), branch.plan)
        for side, branch in enumerate(branches)
    ]
    plan = jvm.new("plans.logical.Union", jvm.seq(plans))
    keys = Named(plan.output()).order
    lineage = {keys[at]: known.renamed(lambda slot: keys[width + slot]) for at, known in merged.items()}
    return Threaded.of(plan, lineage)


def _merge(lineages: list[Lineage], slots: dict[Slot, int]) -> Lineage:
    """Returns one column's lineage, with numbers of slots in place of keys."""

    def number(slot: Slot) -> int:
        return slots.setdefault(slot, len(slots))

    addresses: dict[tuple[str, str, int], tuple[Column, list[int | None]]] = {}
    for side, lineage in enumerate(lineages):
        for index, (column, address) in enumerate(lineage.origins):
            _, slot = addresses.setdefault(
                (column.source, column.name, index), (column, [None] * len(lineages))
            )
            slot[side] = address
    real = [lineage for lineage in lineages if lineage.origins]
    common = [d for d in (real[0].derived if real else ()) if all(d in lineage.derived for lineage in real)]
    return Lineage(
        tuple((column, number(tuple(slot))) for column, slot in addresses.values()),
        {d: number(tuple(lineage.derived.get(d) for lineage in lineages)) for d in common},
        padded=any(lineage.padded for lineage in lineages),
    )
