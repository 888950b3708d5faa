"""What maintenance is asked for, and what it has done."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self

from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.spec.values import counted, size_text

KEEP_VERSIONS_FOR = timedelta(days=14)
#: Lance takes a file that no version refers to for abandoned at this age, and so do we.
ABANDONED_AFTER = timedelta(days=7)
VECTOR_INDEXES = ("IVF_PQ", "IVF_FLAT", "IVF_SQ", "IVF_RQ", "IVF_HNSW_PQ", "IVF_HNSW_FLAT", "IVF_HNSW_SQ")
SCALAR_INDEXES = ("BTREE", "BITMAP", "LABEL_LIST", "INVERTED", "NGRAM", "ZONEMAP", "BLOOMFILTER")

_OTHER_NAMES = {"FTS": "INVERTED", "FULL_TEXT": "INVERTED", "VECTOR": "IVF_PQ", "SCALAR": "BTREE"}


@dataclass(frozen=True)
class Index:
    """An index that a table should have.

    :param column: The column.
    :param index_type: Such as `BITMAP` or `FTS`. The default is `IVF_PQ` for a vector, else `BTREE`.
    :param name: The default is Lance's.
    :param options: More arguments for Lance's `create_scalar_index` or `create_index`, such as `metric`.
    """

    column: str
    index_type: str | None = None
    name: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.index_type is not None:
            kind = self.index_type.strip().upper().replace("-", "_")
            object.__setattr__(self, "index_type", kind := _OTHER_NAMES.get(kind, kind))
            if kind not in (known := (*SCALAR_INDEXES, *VECTOR_INDEXES)):
                raise JobError(f"There is no index of type {kind!r}. {choices(kind, (*known, 'FTS'))}")

    @classmethod
    def of(cls, given: object) -> Self:
        """Also reads `"url"`, `"text:FTS"`, and a dict with the arguments of Lance's own calls."""
        if isinstance(given, cls):
            return given
        if isinstance(given, str):
            column, _, kind = given.partition(":")
            return cls(column.strip(), kind or None)
        if isinstance(given, Mapping) and "column" in given:
            options = dict(given)
            return cls(
                options.pop("column"), options.pop("index_type", None), options.pop("name", None), options
            )
        raise JobError(f'{given!r} is no index. Give a column\'s name, or Index("text", "FTS").')


@dataclass(frozen=True)
class Maintained:
    uri: str
    version: int
    fragments_removed: int
    fragments_added: int
    indexes: list[str]
    holds_dropped: int
    versions_removed: int
    #: Of old versions, and of failed tries.
    bytes_removed: int
    leftovers_removed: int
    indexes_created: list[str]
    purged: bool

    def summary(self) -> str:
        indexes = "1 index" if len(self.indexes) == 1 else f"{len(self.indexes)} indexes"
        erased = ", and its deleted rows are erased" if self.purged else ""
        return (
            f"Compacted {counted(self.fragments_removed, 'fragment')} into {self.fragments_added}, updated {indexes}, "
            f"created {len(self.indexes_created)}, dropped {counted(self.holds_dropped, 'expired hold')}, and removed "
            f"{counted(self.versions_removed, 'version')}, {size_text(self.bytes_removed)} and "
            f"{counted(self.leftovers_removed, 'leftover')}. {self.uri} is at version {self.version}{erased}."
        )
