"""A pinned table, as the planner sees it and as workers open it."""

import copy
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import lance
import numpy as np
import pyarrow as pa

from lance_late_fetch.arrow.display import python_value
from lance_late_fetch.arrow.types import has_blob, survives_spark
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.addresses import ADDRESS, live_rows
from lance_late_fetch.reading.buckets import Buckets
from lance_late_fetch.reading.conditions import conditions_in
from lance_late_fetch.reading.fetch import ColumnReader
from lance_late_fetch.reading.file_contents import CONTENT, FileContents, FileReader
from lance_late_fetch.reading.file_faults import Fault
from lance_late_fetch.reading.missing_keys import MissingKey
from lance_late_fetch.reading.partition import RowsByValue
from lance_late_fetch.reading.statistics import FEWEST_FILES, Spread, Statistics
from lance_late_fetch.reading.survey import Width, survey
from lance_late_fetch.reading.takedown_list import ListedKeys, TakedownList
from lance_late_fetch.spec.measurements import FileCount
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.query import Bounds
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.table.fragments import require_distinct_ids
from lance_late_fetch.table.own_columns import is_own
from lance_late_fetch.table.pins import open_pinned
from lance_late_fetch.table.store import Store


@dataclass(frozen=True)
class Table:
    """All that a worker needs to open a source."""

    pin: Pin
    store: Store
    #: Where the rows are, if the pin exposes only those added since a version.
    added: Bounds | None = None
    #: Set if it stands for binary files.
    contents: FileContents | None = None
    #: Whether it stands for files of any format. `RowFiles` then knows each row's file.
    is_loaded: bool = False
    #: What some rows of those files lack.
    missing_keys: tuple[MissingKey, ...] = ()
    #: Scans leave out the rows with these keys.
    hidden: ListedKeys | None = None
    #: Whether each task reads that list anew. A user's DataFrame may run long after it was made.
    follows_takedowns: bool = False
    #: If set, scans give only these rows.
    within: RowsByValue | None = None
    #: What a query must not use of them.
    faults: tuple[Fault, ...] = ()

    def open(self) -> lance.LanceDataset:
        if self.pin.commit_id is None:  # nothing would tell a cached table from a recreated one
            return open_pinned(self.pin, self.store)
        return _open_cached(self.pin, self.store.table, tuple(self.store.options.items()))

    def without_listed_rows(self) -> "Table":
        """Hides the rows whose keys have been taken down by now."""
        takedowns = TakedownList.of(self.store)
        return replace(self, hidden=takedowns.in_version(self.open()) if takedowns else None)

    def fragment_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the fragments' ids and physical rows. They are listed once per process rather than once per task."""
        ids, rows = _fragment_rows(self.open())
        if self.added is None:
            return ids, rows
        wanted = np.isin(ids, np.array(self.added, np.int64) >> 32)
        return ids[wanted], rows[wanted]

    def reader(self, column: str, derived: dict[str, str] | None = None) -> ColumnReader:
        if self.contents and self.is_fetched_by_path(column):
            return FileReader(self.open(), self.store, self.contents.files, derived)
        return ColumnReader(self.open(), self.store, column, derived)

    def is_fetched_by_path(self, column: str) -> bool:
        return self.contents is not None and column == CONTENT

    @property
    def secrets(self) -> list[str]:
        return [*self.store.secrets, *(self.contents.files.store.secrets if self.contents else ())]


@lru_cache(16)
def _open_cached(pin: Pin, table: TableRef, options: tuple[tuple[str, str], ...]) -> lance.LanceDataset:
    return open_pinned(pin, Store(table, dict(options)))


@lru_cache(16)
def _fragment_rows(dataset: lance.LanceDataset) -> tuple[np.ndarray, np.ndarray]:
    pairs = [(fragment.fragment_id, fragment.physical_rows) for fragment in dataset.get_fragments()]
    ids, rows = np.array(pairs, np.int64).reshape(-1, 2).T
    return ids, rows


@dataclass(frozen=True)
class Column:
    source: str
    field: pa.Field
    #: Average bytes per value in memory: an estimate from a sample, unless the type tells.
    width: float
    is_heavy: bool
    #: Whether some values are far larger than the average.
    is_uneven: bool

    @property
    def name(self) -> str:
        return str(self.field.name)

    @property
    def label(self) -> str:
        return f"{self.source}.{self.name}"

    def require_readable(self) -> None:
        if "`" in self.name:  # Lance writes such a column, and then returns nulls for it or fails
            raise JobError(
                f"Lance cannot read {self.label}, whose name has a backtick. Rename it or leave it out."
            )

    @cached_property
    def by_address(self) -> bool:
        return self.is_heavy or not survives_spark(self.field)


class Source:
    def __init__(self, name: str, table: Table, statistics: Statistics | None = None) -> None:
        self.name = name
        self.table = table
        # An increment reads few files, each of them once.
        self._statistics = None
        if statistics and table.added is None:
            self._statistics = statistics.of(table.store)
        dataset = open_pinned(table.pin, table.store)
        self.metadata: dict[bytes, bytes] = dataset.schema.metadata or {}
        self.buckets = Buckets.of(dataset.schema)
        require_distinct_ids(dataset, table.pin.uri)
        rows = live_rows(dataset, table.added)
        self._rows = rows
        self.fragments = list(rows)
        self.rows = sum(rows.values())
        with table.store.access("read"):
            widths = survey(dataset, table.store, self.fragments, self._statistics)
        if table.contents:
            widths[CONTENT] = Width(table.contents.average_size, is_heavy=True)
        self.columns = {
            field.name: Column(
                name, field, (width := widths[field.name]).average, width.is_heavy, width.is_uneven
            )
            for field in dataset.schema
        }

    def rows_by_fragment(self, filters: Sequence[str], spread: Spread | None = None) -> dict[int, int] | None:
        """Returns the live rows of each fragment that may pass the filters. None if no fragment can be left out."""
        conditions = conditions_in(filters)
        if self._statistics is None or not conditions or len(self.fragments) < FEWEST_FILES:
            return None
        rows = {fragment.fragment_id: count for fragment, count in self._rows.items()}
        kept = self._statistics.candidates(
            self.table.open(), [f.metadata for f in self.fragments], conditions, spread
        )
        if len(kept) < len(rows):
            return {fragment.id: rows[fragment.id] for fragment in kept}
        return None

    def variant(self, name: str, always_heavy: Iterable[str]) -> "Source":
        """Returns the same source under a name, with some columns counted as heavy whatever their size."""
        source = copy.copy(self)
        source.name = name
        source.columns = {n: replace(column, source=name) for n, column in self.columns.items()}
        for column in (column for wanted in always_heavy for column in source.named(wanted)):
            source.columns[column.name] = replace(column, is_heavy=True)
        return source

    @cached_property
    def stored_row_bytes(self) -> float:
        """What a row takes on disk, on average. It is infinite if the data files do not tell."""
        sizes = list(map(_size, self.fragments))
        has_values_elsewhere = self.table.contents or any(
            has_blob(each.field) for each in self.columns.values()
        )
        if has_values_elsewhere or not (self.rows and all(sizes)):
            return math.inf
        return sum(sizes) / self.rows

    @property
    def own_columns(self) -> list[str]:
        """Those in which jobs keep their notes."""
        return [name for name, column in self.columns.items() if is_own(column.field)]

    def without_own_columns(self, unless_named_in: str = "") -> "Source":
        text = unless_named_in.lower()
        source = copy.copy(self)
        source.columns = {
            name: column
            for name, column in self.columns.items()
            if not is_own(column.field) or re.search(rf"\b{re.escape(name.lower())}\b", text)
        }
        return source

    def named(self, name: str) -> list[Column]:
        """Returns the columns that `html` or `crawl.html` means."""
        return [c for c in self.columns.values() if name.lower() in (c.label.lower(), c.name.lower())]

    @cached_property
    def indexes(self) -> dict[str, list[str]]:
        """The table's indexes, each with the columns that it covers."""
        with self.table.store.access("read"):
            described = self.table.open().describe_indices()
        return {index.name: index.field_names for index in described if not index.name.startswith("__")}

    def untrusted_indexes(self, trusted: Iterable[str]) -> list[str]:
        """Returns the indexes that are not among `trusted`, which are named as `ds_idx` or `crawl.ds_idx`."""
        names = {name.lower() for name in trusted}
        return [
            name for name in self.indexes if names.isdisjoint({name.lower(), f"{self.name}.{name}".lower()})
        ]

    @property
    def key_column(self) -> str | None:
        """Its first light column, by which people can find a row."""
        return next(
            (name for name, column in self.columns.items() if not column.by_address and "`" not in name), None
        )

    def key_at(self, address: int) -> str:
        name = self.key_column
        if name is None:
            return f"{ADDRESS}={address}"
        return f"{name}={python_value(self.table.reader(name).take(np.array([address]))[0])!r}"


def files_of(table: str, fragments: Sequence[lance.LanceFragment]) -> FileCount:
    return FileCount(table, len(fragments), sum(map(_size, fragments)))


def _size(fragment: lance.LanceFragment) -> int:
    return sum(file.file_size_bytes or 0 for file in fragment.data_files())
