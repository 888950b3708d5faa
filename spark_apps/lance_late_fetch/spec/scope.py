"""A scope says which part of the target a run wrote. Two runs compete only if their scopes overlap."""

import base64
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, get_args

from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.increment import COLUMN


@dataclass(frozen=True)
class PartitionScope:
    """The rows that have these values. With no column, it is all rows."""

    kind: ClassVar[str] = "partition"
    #: Column → value as text, or None for null.
    values: Mapping[str, str | None]

    @property
    def tag(self) -> str:
        return f"p{digest(sorted(self.values))[:8]}_{digest(self.values)}" if self.values else ALL_ROWS_TAG


@dataclass(frozen=True)
class IncrementScope:
    """The rows of one increment."""

    kind: ClassVar[str] = "increment"
    series: str
    key: str

    @property
    def values(self) -> dict[str, str]:
        return {COLUMN: self.key}

    @property
    def tag(self) -> str:
        return series_tag(self.series)


@dataclass(frozen=True)
class ColumnScope:
    """Some columns of some rows."""

    kind: ClassVar[str] = "columns"
    tag: ClassVar[str] = "columns"
    columns: list[str]
    #: Fragment id → the offsets of those rows, as a compressed bitmap.
    rows: Mapping[str, str]


@dataclass(frozen=True)
class UnknownScope:
    """A scope of a later release. It overlaps everything."""

    kind: ClassVar[str] = "unknown"
    tag: ClassVar[str] = "unknown"


Scope = PartitionScope | IncrementScope | ColumnScope | UnknownScope
_KINDS: dict[str, type[Scope]] = {scope.kind: scope for scope in get_args(Scope)}
ALL_ROWS_TAG = "all"
_TAG = re.compile(r"all|columns|p[0-9a-f]{8}_[0-9a-f]{16}|s[0-9a-f]{16}")


def overlaps(one: Scope, other: Scope) -> bool:
    """Whether a row could be in both. Replacing rows does not compete with adding columns to them."""
    if isinstance(one, UnknownScope) or isinstance(other, UnknownScope):
        return True
    if isinstance(one, ColumnScope) and isinstance(other, ColumnScope):
        shared = one.rows.keys() & other.rows.keys()
        return not set(one.columns).isdisjoint(other.columns) and any(
            _bits(one.rows[fragment]) & _bits(other.rows[fragment]) for fragment in shared
        )
    if isinstance(one, ColumnScope) or isinstance(other, ColumnScope):
        return False
    return all(other.values.get(column, value) == value for column, value in one.values.items())


def covers(one: Scope, other: Scope) -> bool:
    """Whether every row of `other` is in `one`."""
    if isinstance(one, PartitionScope) and isinstance(other, PartitionScope):
        return one.values.items() <= other.values.items()
    return one == other


def series_tag(series: str) -> str:
    return f"s{digest(series)}"


def is_known_tag(tag: str | None) -> bool:
    """A tag stands for a scope in a receipt's file name, so that most receipts need not be read."""
    return tag is not None and bool(_TAG.fullmatch(tag))


def may_overlap(scope: Scope, tag: str | None) -> bool:
    """Whether a scope with this tag could overlap `scope`."""
    if tag is None or not (is_known_tag(tag) and is_known_tag(scope.tag)) or tag == scope.tag:
        return True
    same_columns = tag.partition("_")[0] == scope.tag.partition("_")[0]
    return not same_columns and ColumnScope.tag not in (tag, scope.tag)


def scope_to_json(scope: Scope) -> dict[str, Any]:
    return {"kind": scope.kind, **asdict(scope)}


def scope_from_json(data: Mapping[str, Any]) -> Scope:
    kind = _KINDS.get(data["kind"])
    return kind(**{name: value for name, value in data.items() if name != "kind"}) if kind else UnknownScope()


def bitmap(packed_bits: bytes) -> str:
    """Returns a bitmap in the form of `ColumnScope.rows`. The first row is the lowest bit."""
    return base64.b64encode(zlib.compress(packed_bits)).decode()


def _bits(text: str) -> int:
    return int.from_bytes(zlib.decompress(base64.b64decode(text)), "little")
