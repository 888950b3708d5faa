"""What is known about an attribute that is a source column, unchanged."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lance_late_fetch.catalyst.jvm import Node
from lance_late_fetch.catalyst.sequences import Named
from lance_late_fetch.reading.scan import Form
from lance_late_fetch.reading.source import Column


@dataclass(frozen=True)
class Derivation:
    """A small function of one column, which is computed at the scan and then travels beside it."""

    key: Hashable
    #: Set if the scan computes it itself.
    form: Form | None = field(default=None, compare=False)
    #: Otherwise, builds the expression over a given attribute.
    build: Callable[[Node], Node] | None = field(default=None, compare=False)

    @classmethod
    def by_scan(cls, form: Form) -> "Derivation":
        return cls(form, form)


@dataclass(frozen=True)
class Lineage:
    #: Each column that the value may come from, with the key of the attribute that holds its address.
    #: A union has several; in any row, at most one of the addresses is not null.
    origins: tuple[tuple[Column, int], ...]
    #: The keys of the attributes that hold functions of the value.
    derived: Mapping[Derivation, int] = field(default_factory=dict)
    #: Whether a row may have no address at all, as after an outer join.
    padded: bool = False

    @property
    def columns(self) -> list[Column]:
        return [column for column, _ in self.origins]

    @property
    def companions(self) -> list[int]:
        """The attributes that must go wherever this one goes."""
        return [address for _, address in self.origins] + list(self.derived.values())

    def renamed(self, new_key: Callable[[int], int]) -> "Lineage":
        return replace(
            self,
            origins=tuple((column, new_key(address)) for column, address in self.origins),
            derived={derivation: new_key(old) for derivation, old in self.derived.items()},
        )


@dataclass(frozen=True)
class Threaded:
    """A plan with companions added to its output."""

    plan: Node
    output: Named
    lineage: dict[int, Lineage]

    @classmethod
    def of(cls, plan: Node, lineage: Mapping[int, Lineage]) -> "Threaded":
        output = Named(plan.output())
        return cls(plan, output, {key: known for key, known in lineage.items() if key in output})


@dataclass(frozen=True)
class Visible:
    """The attributes that a node's expressions can name: its children's, and in a subquery those of the query."""

    output: Mapping[int, Node]
    lineage: Mapping[int, Lineage]

    def with_children(self, children: Sequence[Threaded]) -> "Visible":
        outputs: list[Any] = [self.output, *(child.output for child in children)]
        lineage = dict(self.lineage)
        for child in children:
            lineage |= child.lineage
        return Visible(ChainMap(*outputs), lineage)


NOTHING = Visible({}, {})

#: (source, column) → the functions of it that the query uses.
Wanted = dict[tuple[str, str], set[Derivation]]
