"""An increment: the result for the source rows that were added between two versions."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

#: The target's column that says which increment wrote a row.
COLUMN = "_increment"
DEFAULT_SERIES = "main"

#: The versions after the first, up to and with the second.
Span = tuple[int, int]


@dataclass(frozen=True)
class Increment:
    #: The value of COLUMN in its rows, which no other increment has.
    key: str
    since: int
    until: int
    #: All that the series has published once this increment is in.
    published: list[Span]
    #: The pin of the last version in `published`.
    newest: dict[str, Any]
    #: The attempt that was the last to publish when this one was planned.
    follows: str | None
    #: Whether it replaces what its task had published before a clear.
    is_repeat: bool
    #: Names the query and its parameters.
    job_hash: str

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"published": [list(span) for span in self.published]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        known = {field.name: data[field.name] for field in fields(cls)}
        known["published"] = [tuple(span) for span in data["published"]]
        return cls(**known)


def joined(spans: Iterable[Span]) -> list[Span]:
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            start, earlier_end = result.pop()
            end = max(end, earlier_end)
        result.append((start, end))
    return result


def without(wanted: Span, taken: list[Span]) -> list[Span]:
    """The parts of a span that others, which are joined, leave out."""
    starts, ends = [0, *(end for _, end in taken)], [*(start for start, _ in taken), wanted[1]]
    gaps = [(max(start, wanted[0]), min(end, wanted[1])) for start, end in zip(starts, ends, strict=True)]
    return [(start, end) for start, end in gaps if start < end]
