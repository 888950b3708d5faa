"""A pinned table, as the planner sees it and as workers open it."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import lance
import numpy as np
import pyarrow as pa

from lance_late_fetch.arrow.types import fixed_width, has_blob, survives_spark
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.addresses import ADDRESS, live_addresses, live_rows
from lance_late_fetch.reading.fetch import BATCH_BYTES, ColumnReader, fetch_batches
from lance_late_fetch.spec.measurements import Files
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.query import Bounds
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.table.fragments import require_distinct_ids
from lance_late_fetch.table.pins import open_pinned
from lance_late_fetch.table.store import Store

HEAVY_BYTES = 256
_SAMPLED_FRAGMENTS = 3
_SAMPLED_ROWS = 48
_SURVEYED_ROWS = 100_000
_HUGE_VALUE = 1 << 20


@dataclass(frozen=True)
class Table:
    """All that a worker needs to open a source."""

    pin: Pin
    store: Store
    #: Where the rows are, if the pin exposes only those added since a version.
    added: Bounds | None = None

    def open(self) -> lance.LanceDataset:
        if self.pin.commit_id is None:  # nothing would tell a cached table from a recreated one
            return open_pinned(self.pin, self.store)
        return _open_cached(self.pin, self.store.table, tuple(self.store.options.items()))

    def fragment_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The fragments' ids and physical rows, listed once per process rather than once per task."""
        ids, rows = _fragment_rows(self.open())
        wanted = slice(None) if self.added is None else np.isin(ids, np.array(self.added, np.int64) >> 32)
        return ids[wanted], rows[wanted]

    def reader(self, column: str, derived: dict[str, str] | None = None) -> ColumnReader:
        return ColumnReader(self.open(), self.store, column, derived)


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
    def __init__(self, name: str, table: Table) -> None:
        self.name, self.table = name, table
        dataset = open_pinned(table.pin, table.store)
        self.metadata: dict[bytes, bytes] = dataset.schema.metadata or {}
        require_distinct_ids(dataset, table.pin.uri)
        rows = live_rows(dataset, table.added)
        self.fragments, self.rows = list(rows), sum(rows.values())
        survey = np.concatenate([np.empty(0, np.int64), *table.store.each(_survey, _telling(self.fragments))])
        columns = table.store.each(partial(self._describe, survey), list(dataset.schema))
        self.columns = {column.name: column for column in columns}

    def variant(self, name: str, always_heavy: Iterable[str]) -> "Source":
        """Returns the same source under a name, with some columns counted as heavy whatever their size."""
        source = copy.copy(self)
        source.name, source.columns = (
            name,
            {n: replace(column, source=name) for n, column in self.columns.items()},
        )
        for column in (column for wanted in always_heavy for column in source.named(wanted)):
            source.columns[column.name] = replace(column, is_heavy=True)
        return source

    def named(self, name: str) -> list[Column]:
        """The columns that `html` or `crawl.html` means."""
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

    def key_at(self, address: int) -> str:
        """The first light column of a row, by which people can find it."""
        for name, column in self.columns.items():
            if not column.by_address and "`" not in name:
                _, (taken,) = next(fetch_batches([(self.table.reader(name), np.array([address]))]))
                return f"{name}={taken[name][0].as_py()!r}"
        return f"{ADDRESS}={address}"

    def _describe(self, survey: np.ndarray, field: pa.Field) -> Column:
        width = fixed_width(field.type)
        if width is not None or not len(survey) or "`" in field.name:
            return Column(self.name, field, width or 0, (width or 0) > HEAVY_BYTES or has_blob(field))
        reader = self.table.reader(field.name)
        if has_blob(field):
            return Column(self.name, field, float(reader.stored(_spread(survey, 1000)).mean()), True)
        stored = reader.stored(survey)
        # Values in memory against the same on disk scale the disk figures, which cover far more rows.
        # They are picked by their share of the bytes, since large values compress differently.
        small = np.flatnonzero(stored < _HUGE_VALUE)
        ends = np.cumsum(stored[small], dtype=np.float64)
        shares = np.linspace(0, ends[-1], _SAMPLED_ROWS, endpoint=False) if len(small) else ends
        picked = small[np.unique(np.searchsorted(ends, shares))]
        ratios = []
        for part, (taken,) in fetch_batches([(reader, survey[picked])]):
            ratios += [taken[field.name].nbytes / stored[picked[part]].sum()] * len(picked[part])
            if reader.fetched_bytes > BATCH_BYTES:
                break
        expansion = np.mean(ratios) if ratios else 1
        average = float(stored.mean() * expansion)
        return Column(self.name, field, average, average > HEAVY_BYTES or stored.max() > _HUGE_VALUE)


def files_of(table: str, fragments: Sequence[lance.LanceFragment]) -> Files:
    return Files(table, len(fragments), sum(map(_size, fragments)))


def _size(fragment: lance.LanceFragment) -> int:
    return sum(file.file_size_bytes or 0 for file in fragment.data_files())


def _survey(fragment: lance.LanceFragment) -> np.ndarray:
    return live_addresses(fragment)[:_SURVEYED_ROWS]


def _telling(fragments: list[lance.LanceFragment]) -> list[lance.LanceFragment]:
    """The oldest, the newest, and the one with the widest rows: a column may be null in the others."""

    def row_bytes(fragment: lance.LanceFragment) -> float:
        return _size(fragment) / fragment.physical_rows

    if len(fragments) <= _SAMPLED_FRAGMENTS:
        return fragments
    return [fragments[0], max(fragments[1:-1], key=row_bytes), fragments[-1]]


def _spread(values: np.ndarray, count: int) -> np.ndarray:
    return values[np.unique(np.linspace(0, len(values) - 1, min(count, len(values))).astype(np.int64))]
