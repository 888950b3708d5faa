"""Matches a result's columns to the target's, before anything is written."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import lance
import pyarrow as pa

from lance_late_fetch.arrow.cast import conform, conform_column
from lance_late_fetch.arrow.growth import Step
from lance_late_fetch.arrow.open_types import HasValue, settled
from lance_late_fetch.arrow.schemas import parse_schema
from lance_late_fetch.arrow.types import fits, plain_type
from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.reading.assemble import Lookup, Rows
from lance_late_fetch.reading.buckets import Buckets
from lance_late_fetch.reading.partition import Partition, natural_type, typed_value
from lance_late_fetch.spec import increment
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.values import PartitionValue
from lance_late_fetch.table.columns import check_names, find_name, portable
from lance_late_fetch.table.fields import Layout, layout_of_columns
from lance_late_fetch.table.fragments import require_distinct_ids
from lance_late_fetch.table.own_columns import is_own
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.file_versions import require_storable, version_for_new_table
from lance_late_fetch.writing.growth_rules import GrowthRules
from lance_late_fetch.writing.new_buckets import (
    have_the_same_buckets,
    warn_of_lost_buckets,
    warn_of_other_buckets,
    with_buckets,
)
from lance_late_fetch.writing.new_columns import is_abandoned, require_can_add
from lance_late_fetch.writing.schema_growth import Growth

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    store: Store
    #: The columns that are written: those of the table, and then the additions.
    schema: pa.Schema
    partition: Partition
    #: For each column of the schema, the result's column that fills it.
    filled_by: tuple[str | None, ...]
    exists: bool
    #: None is Lance's default for a new table.
    file_version: str | None
    #: The columns that the table does not have yet.
    additions: tuple[pa.Field, ...] = ()
    #: The field ids of the columns that stay as they are, when they were matched.
    layout: Layout = field(default_factory=dict)
    #: For a table that does not exist yet.
    stable_row_ids: bool = False
    #: The columns by whose values the written rows are counted.
    counted_by: pa.Schema | None = None
    #: The result's columns that are copied as they are stored.
    spliced: Mapping[str, Lookup] = field(default_factory=dict)
    #: The table's columns that need another type first. The schema has that type.
    growths: tuple[Growth, ...] = ()
    #: The result's columns that have an open type where the table has another.
    open_columns: frozenset[str] = frozenset()
    #: Whether there is a table all the same, whose columns count for nothing.
    replaces_schema: bool = False
    buckets: Buckets | None = None

    @property
    def changes_columns(self) -> bool:
        return bool(self.additions or self.growths or self.replaces_schema)

    def arrange(self, columns: dict[str, pa.Array], rows: int) -> Iterator[pa.RecordBatch]:
        """Yields a batch of the result as the target stores it. It is split if a dictionary would overflow."""
        step = max(rows, 1)
        for column, name in zip(self.schema, self.filled_by, strict=True):
            if name is not None and pa.types.is_dictionary(column.type):
                capacity = 2 ** (column.type.index_type.bit_width - 1) - 1
                if (
                    step > capacity
                    and len(conform(columns[name], column.type.value_type).unique()) > capacity
                ):
                    step = capacity
        for start in range(0, rows, step):
            part = {name: array.slice(start, step) for name, array in columns.items()}
            yield self._arranged(part, min(step, rows - start))

    @property
    def inspected_columns(self) -> set[str]:
        """The columns whose values are looked at as they are written. They cannot be spliced."""
        names = set(self.partition.columns)
        if self.counted_by:
            names.update(self.counted_by.names)
        if self.buckets:
            names.update(self.buckets.names)
        return names

    def filler_of(self, name: str) -> str | None:
        names: list[str] = self.schema.names
        return self.filled_by[names.index(name)]

    def as_stored(self, rows: Rows, names: Collection[str]) -> pa.RecordBatch:
        """Returns the values that some columns would get."""
        columns = {}
        for name in names:
            filler = self.filler_of(name)
            if filler is None:
                array = pa.repeat(self.partition.values.get(name, pa.scalar(None)), rows.count)
            else:
                array = rows.columns[filler]
            columns[name] = conform_column(array, pa.field(name, plain_type(self.schema.field(name).type)))
        return pa.record_batch(columns)

    def _arranged(self, columns: dict[str, pa.Array], rows: int) -> pa.RecordBatch:
        arrays = []
        for column, name in zip(self.schema, self.filled_by, strict=True):
            if name is not None:
                array = columns[name]
            else:
                array = pa.repeat(self.partition.values.get(column.name, pa.scalar(None)), rows)
            if name in self.open_columns:
                array = self._settled(array, column)
            arrays.append(self._conformed(array, column))
            require_storable(arrays[-1], column, self.file_version)
        batch = pa.record_batch(arrays, schema=self.schema)
        self.partition.require(batch)
        return batch

    def _settled(self, array: pa.Array, column: pa.Field) -> pa.Array:
        try:
            return settled(array, column.type)
        except HasValue:
            raise Growth(column, column.with_type(array.type)).refusal(
                self.store, "that could lose data"
            ) from None

    def _conformed(self, array: pa.Array, column: pa.Field) -> pa.Array:
        try:
            return conform_column(array, column)
        except JobError as error:
            if not self.exists:
                raise
            raise JobError(
                f"{str(error).rstrip('.')}. To change its type, overwrite the table with replace_schema."
            ) from None


def match_columns(
    result: pa.Schema,
    store: Store,
    partition: Mapping[str, PartitionValue],
    *,
    merge_schema: bool = False,
    replace_schema: bool = False,
    may_lack_members: bool = True,
    own_column: str | None = None,
    new_table: NewTable | None = None,
) -> Destination:
    """Refuses a result that does not fit the table. It changes nothing.

    `own_column` is a partition column that belongs to the run. It is added if it is missing, and a result
    column of that name is dropped. With `replace_schema`, the table counts as new unless that would change nothing.
    """
    check_names(result.names)
    head = store.open()
    if head is not None:
        require_distinct_ids(head, store.uri)
    new_table = new_table or NewTable()
    match = partial(_Match, result, store, partition, merge_schema, may_lack_members, own_column, new_table)
    if head is None:
        return _bucketed(match(None).destination(), new_table)
    if replace_schema:
        anew = _bucketed(match(None).destination(), new_table)
        if not (
            _has_the_same_columns(anew.schema, head.schema)
            and have_the_same_buckets(anew.schema, head.schema)
        ):
            warn_of_lost_buckets(head.schema, new_table, store.uri)
            return replace(anew, file_version=head.data_storage_version, replaces_schema=True)
    warn_of_other_buckets(head.schema, new_table, store.uri)
    destination = match(head).destination()
    return replace(destination, buckets=Buckets.of(destination.schema))


def _bucketed(new: Destination, new_table: NewTable) -> Destination:
    schema = with_buckets(new.schema, new_table)
    return replace(new, schema=schema, buckets=Buckets.of(schema))


def _has_the_same_columns(wanted: pa.Schema, stored: pa.Schema) -> bool:
    return wanted.names == stored.names and all(
        new.type == old.type and (old.nullable or not new.nullable)
        for new, old in zip(wanted, stored, strict=True)
    )


@dataclass
class _Match:
    """The steps of `match_columns`."""

    result: pa.Schema
    store: Store
    partition: Mapping[str, PartitionValue]
    merge_schema: bool
    may_lack_members: bool
    own_column: str | None
    new_table: NewTable
    head: lance.LanceDataset | None

    def __post_init__(self) -> None:
        self._declared = None
        if self.head is None and self.new_table.schema is not None:
            self._declared = parse_schema(self.new_table.schema)
            check_names(self._declared.names)
        fields = [each for each in self.result if each.name.lower() != self.own_column]
        self._stored, self._new, self._filled_by = _paired(
            fields, self.store, self.head, self.merge_schema, self._declared
        )
        self._growths: list[Growth] = []
        self._open_columns: set[str] = set()

    def destination(self) -> Destination:
        self._grow_columns()
        values = self._partition_values()
        self._require_needed_columns(values)
        self._require_asked_for(values)
        fillers = tuple(self._filled_by.get(name) for name in (*self._stored, *self._new))
        destination = partial(
            Destination,
            self.store,
            partition=Partition(values),
            filled_by=fillers,
            open_columns=frozenset(self._open_columns),
        )
        if self.head is None:
            schema = self._schema_of_a_new_table()
            version = self.new_table.file_version or version_for_new_table(schema)
            return destination(
                schema, exists=False, file_version=version, stable_row_ids=self.new_table.stable_row_ids
            )
        additions = tuple(portable(each.with_nullable(True)) for each in self._new.values())
        require_can_add(self.store, self.head, additions)
        unchanged = self._stored.keys() - {growth.name for growth in self._growths}
        return destination(
            pa.schema([*self._stored.values(), *additions]),
            exists=True,
            file_version=self.head.data_storage_version,
            additions=additions,
            layout=layout_of_columns(self.head.lance_schema, unchanged),
            growths=tuple(self._growths),
        )

    def _grow_columns(self) -> None:
        rules = GrowthRules(self.store, self.head, self.merge_schema, self.may_lack_members)
        for name, given in self._filled_by.items():
            if name not in self._stored:
                continue
            growth, steps = rules.fit(self._stored[name], self.result.field(given))
            if Step.FILL in steps:
                self._open_columns.add(given)
            if growth.changes_the_type:
                self._stored[name] = growth.after
                self._growths.append(growth)

    def _partition_values(self) -> dict[str, pa.Scalar]:
        """It adds a partition column that neither the result nor a new table has."""
        values = {}
        for column, value in self.partition.items():
            name = find_name(column, [*self._stored, *self._new])
            if name not in self._stored and column != self.own_column:
                self._require_may_add_to_the_partition(column)
            if name is None:
                check_names([column])
                name = column
                self._new[name] = pa.field(name, natural_type(name, value))
            if name in values:
                raise JobError(f"The partition names column {name!r} twice.")
            values[name] = typed_value(value, (self._stored | self._new)[name])
        return values

    def _require_may_add_to_the_partition(self, column: str) -> None:
        """The rows that this run is meant to replace would be null in a new column, and would stay."""
        if self.head is not None and (self.head.count_rows() or not self.merge_schema):
            raise JobError(
                f"{self.store.uri} has no partition column {column!r}. {choices(column, self._stored)}"
            )

    def _require_needed_columns(self, partition: Collection[str]) -> None:
        for name in self._stored.keys() - {*self._filled_by, *partition, increment.COLUMN}:
            if not self._stored[name].nullable:
                raise JobError(f"The result lacks column {name!r}, which {self.store.uri} requires.")
            if not is_own(self._stored[name]):
                log.warning(
                    "The result lacks the target's column %r, so it is null in the rows that it writes.", name
                )

    def _require_asked_for(self, partition: Collection[str]) -> None:
        unasked = [name for name, each in self._new.items() if name != self.own_column and not is_own(each)]
        if self.head is not None:
            owner = self.store.uri
        elif self._declared:
            owner = f"The schema of the new table {self.store.uri}"
            unasked = [name for name in unasked if name not in partition]
        else:
            return
        if unasked and not self.merge_schema:
            raise JobError(
                f"{owner} has no column {', '.join(map(repr, unasked))}. Set merge_schema to add it, or leave it "
                "out of the result."
            )

    def _schema_of_a_new_table(self) -> pa.Schema:
        metadata = dict(self.result.metadata or {})
        if self._declared:
            metadata |= self._declared.metadata or {}
        return pa.schema([*self._stored.values(), *map(portable, self._new.values())], metadata or None)


def pair_columns(
    fields: Sequence[pa.Field], store: Store, head: lance.LanceDataset, *, may_retype: bool
) -> tuple[dict[str, pa.Field], dict[str, pa.Field], dict[str, str]]:
    """Returns the table's columns, the columns that it lacks, and for each of both the field that fills it.

    No column grows. With `may_retype`, one that a failed run has left counts as lacking if its type does not fit.
    """
    stored, new, filled_by = _paired(fields, store, head, may_retype, None)
    for name, given in zip(filled_by, fields, strict=True):
        if name in stored and not fits(given.type, stored[name].type):
            raise JobError(
                f"Column {given.name!r} is {given.type} in the result but {stored[name].type} in {store.uri}, "
                "which could lose data. Cast it, or write to another column."
            )
    return stored, new, filled_by


def _paired(
    fields: Sequence[pa.Field],
    store: Store,
    head: lance.LanceDataset | None,
    may_retype: bool,
    declared: pa.Schema | None,
) -> tuple[dict[str, pa.Field], dict[str, pa.Field], dict[str, str]]:
    """`declared` is the schema of a table that does not exist yet."""
    columns = declared if head is None else head.schema
    stored = {each.name: each for each in columns or ()}
    stored_names = list(stored)
    new = {}
    filled_by: dict[str, str] = {}
    for given in fields:
        name = given.name if given.name in stored else find_name(given.name, stored_names) or given.name
        if name in filled_by:
            raise JobError(f"Result columns {filled_by[name]!r} and {given.name!r} both match {name!r}.")
        is_misfit = name in stored and not fits(given.type, stored[name].type)
        if is_misfit and may_retype and head is not None and is_abandoned(store, head, name):
            del stored[name]
        if name not in stored:
            new[name] = given.with_name(name)
        filled_by[name] = given.name
    return stored, new, filled_by
