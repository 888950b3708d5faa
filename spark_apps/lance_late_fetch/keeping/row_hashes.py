"""Hashes rows of light values and addresses, by the values that the target stores or would store."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import lance
import numpy as np
import pyarrow as pa

from lance_late_fetch.arrow.cast import conform_column, one_array
from lance_late_fetch.arrow.open_types import HasValue, settled
from lance_late_fetch.arrow.types import has_json, plain_type
from lance_late_fetch.arrow.value_hashes import DIGEST_BYTES, Digests, as_binary, digests_of, hash_rows
from lance_late_fetch.errors import JobError
from lance_late_fetch.keeping.relations import Batches
from lance_late_fetch.reading.addresses import addresses_of
from lance_late_fetch.reading.assemble import Output, carried_values
from lance_late_fetch.reading.hash_cache import ColumnHashes, HashKind
from lance_late_fetch.table.store import Store


@dataclass(frozen=True)
class HashedColumn:
    #: Where its values come from. One that is neither carried nor looked up is null.
    output: Output
    #: The type in which they are compared.
    kind: pa.DataType
    #: Whether a value counts by its own hash. Both sides of a comparison must agree, and a lookup needs it.
    is_digested: bool = True
    #: Whether the output's type stands in for one that was not known.
    is_open: bool = False

    def converted(self, array: pa.Array) -> pa.Array:
        name = self.output.field.name
        array = conform_column(array, pa.field(name, plain_type(self.output.field.type)))
        if self.is_open:
            array = settled(array, self.kind)
        if has_json(pa.field(name, self.kind)):
            return _as_lance_stores(conform_column(array, pa.field(name, self.kind)))
        return conform_column(array, pa.field(name, plain_type(self.kind)))

    def digests(self, array: pa.Array) -> Digests:
        """A value that does not fit the type gets a hash that no other has. Writing it will say what is wrong."""
        try:
            return digests_of(self.converted(array))
        except (JobError, HasValue):
            if len(array) == 1:
                return np.frombuffer(uuid.uuid4().bytes, np.uint8).reshape(1, DIGEST_BYTES)
            half = len(array) // 2
            return np.concatenate([self.digests(array[:half]), self.digests(array[half:])])


class RowHasher:
    """For one task. Heavy values are read only if the cache lacks their hashes."""

    def __init__(self, columns: Sequence[HashedColumn], cache: Store) -> None:
        self._columns = columns
        self._cached = {
            (at, lookup.address): ColumnHashes(
                lookup.table, lookup.column, [_kind_for(column, lookup.column)], cache
            )
            for at, column in enumerate(columns)
            for lookup in column.output.lookups
        }

    def hashes(self, batch: pa.RecordBatch, *more: pa.Array) -> Digests:
        return hash_rows([*more, *(self._values(at, batch) for at in range(len(self._columns)))])

    def over(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        """Hands the batches on, and keeps the new hashes after the last."""
        try:
            yield from (batch for batch in batches if batch.num_rows)
        finally:
            for hashes in self._cached.values():
                hashes.save()

    def _values(self, at: int, batch: pa.RecordBatch) -> pa.Array:
        column = self._columns[at]
        output = column.output
        if output.lookups:
            # A row has an address in at most one lookup, and the others give zeros.
            found = [
                self._cached[at, each.address].at(addresses_of(batch[each.address]))[0]
                for each in output.lookups
            ]
            return as_binary(np.bitwise_or.reduce(found))
        array = pa.nulls(batch.num_rows) if output.carried is None else carried_values(output, batch)
        if column.is_digested:
            return as_binary(column.digests(array))
        return column.converted(array)


def hash_of_values(columns: Sequence[HashedColumn], values: Sequence[pa.Array], *more: pa.Array) -> Digests:
    """Returns what a RowHasher gives for digested columns, from the values themselves."""
    digests = [as_binary(column.digests(array)) for column, array in zip(columns, values, strict=True)]
    return hash_rows([*more, *digests])


def halves(hashes: Digests, is_null: np.ndarray | None = None) -> list[pa.Array]:
    """Returns hashes as two columns of numbers, which the engine sorts and joins quickly."""
    return [pa.array(half, mask=is_null) for half in np.ascontiguousarray(hashes).view("<i8").T]


def with_columns(batch: pa.RecordBatch, added: pa.Schema, arrays: Sequence[pa.Array]) -> pa.RecordBatch:
    return pa.record_batch([*batch.columns, *arrays], schema=pa.schema([*batch.schema, *added]))


def _kind_for(column: HashedColumn, stored_as: str) -> HashKind:
    types = f"{column.output.field.type} as {column.kind}, open: {column.is_open}"
    return HashKind(types, DIGEST_BYTES, lambda taken: column.digests(taken[stored_as]))


def _as_lance_stores(array: pa.Array) -> pa.Array:
    """Lance keeps JSON in a form of its own, without its spaces and its order of keys."""
    try:
        table = lance.write_dataset(pa.table({"v": array}), f"memory://{uuid.uuid4().hex}")
    except (OSError, ValueError):
        return array
    return one_array(table.to_table()["v"])
