"""The worker's last step: take the late columns, and stage the rows as fragments of the target."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import lance
import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata, write_fragments
from lance.schema import LanceSchema

from lance_late_fetch.errors import STORE_ERRORS, JobError, TransientError
from lance_late_fetch.storage import tables
from lance_late_fetch.storage.conform import conform_column
from lance_late_fetch.storage.destination import Destination
from lance_late_fetch.storage.fetch import NO_ROW, ColumnReader, addresses_of, fetch_batches
from lance_late_fetch.storage.source import Table

if TYPE_CHECKING:
    from lance.lance.schema import LanceField

#: Field id → what the field is. Data files name their columns by id alone.
Layout = dict[int, tuple[tuple[str, ...], str]]

_LARGEST_FILE_BYTES = 4 << 30


@dataclass(frozen=True)
class Lookup:
    """A source column to take, and the input column that holds the addresses."""

    table: Table
    column: str
    address: str


@dataclass(frozen=True)
class Output:
    """A result column: either Spark carried it, or it is taken from the lookup that has an address."""

    field: pa.Field
    carried: str | None = None
    lookups: tuple[Lookup, ...] = ()


@dataclass(frozen=True)
class Staged:
    """What one task wrote. No reader sees it before the driver commits."""

    fragments: list[FragmentMetadata]
    layout: Layout
    rows_received: int
    fetched_bytes: int = 0

    @property
    def rows(self) -> int:
        return sum(fragment.physical_rows for fragment in self.fragments)


class Assembler:
    """Turns Spark's batches of light columns and addresses into the result's columns."""

    def __init__(self, outputs: Iterable[Output]) -> None:
        self._outputs = list(outputs)
        self._readers: dict[tuple[str, str], ColumnReader] = {
            (lookup.address, lookup.column): lookup.table.reader(lookup.column)
            for output in self._outputs
            for lookup in output.lookups
        }
        self.rows_received = 0

    @property
    def fetched_bytes(self) -> int:
        return sum(reader.fetched_bytes for reader in self._readers.values())

    def assemble(self, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[dict[str, pa.Array], int]]:
        for batch in batches:
            self.rows_received += batch.num_rows
            requests = [(reader, addresses_of(batch[name])) for (name, _), reader in self._readers.items()]
            for part, taken in fetch_batches(requests) if requests else [(slice(None), [])]:
                light = batch[part]
                values = {key: arrays[key[1]] for key, arrays in zip(self._readers, taken, strict=True)}
                yield {o.field.name: _column(o, light, values) for o in self._outputs}, light.num_rows


def _column(output: Output, light: pa.RecordBatch, taken: dict[tuple[str, str], pa.Array]) -> pa.Array:
    # Dictionaries are encoded last, for each batch as it is written.
    kind = output.field.type
    field = pa.field(output.field.name, kind.value_type if pa.types.is_dictionary(kind) else kind)
    if output.carried is not None:
        return conform_column(_valid(light[output.carried], field.name), field)
    arrays = [conform_column(taken[lookup.address, lookup.column], field) for lookup in output.lookups]
    if len(arrays) == 1:
        return arrays[0]
    # Each row of a union has an address in at most one branch, and is null in the others.
    rows = np.arange(light.num_rows)
    branch = np.argmax([addresses_of(light[lookup.address]) != NO_ROW for lookup in output.lookups], axis=0)
    return pa.concat_arrays(arrays).take(branch * len(rows) + rows)


def _valid(array: pa.Array, name: str) -> pa.Array:
    """Spark's strings may hold any bytes. Lance would write them, and then fail to read the table."""
    try:
        array.validate(full=True)
    except pa.ArrowInvalid as error:
        raise JobError(
            f"Column {name!r} has text that is not UTF-8 ({error}). Wrap it in make_valid_utf8, or keep it binary."
        ) from None
    return array


def stage(batches: Iterable[pa.RecordBatch], assembler: Assembler, destination: Destination) -> Staged:
    arranged = (
        batch for columns, rows in assembler.assemble(batches) for batch in destination.arrange(columns, rows)
    )
    fragments, schema = write_files(arranged, destination)
    return Staged(fragments, layout_of(schema), assembler.rows_received, assembler.fetched_bytes)


def write_files(
    batches: Iterable[pa.RecordBatch], destination: Destination
) -> tuple[list[FragmentMetadata], LanceSchema]:
    """Writes fragments, and returns them with the schema whose field ids they use."""
    location, failures = destination.location, []

    def watched() -> Iterator[pa.RecordBatch]:
        # Lance reduces an exception from its input to a line of text.
        try:
            yield from batches
        except BaseException as error:
            failures.append(error)
            raise

    head = tables.open_latest(location) if destination.exists else None
    if head is not None and not all(field in list(head.schema) for field in destination.schema):
        raise TransientError(f"The columns of {location.uri} changed while this run was writing.")
    try:
        transaction = write_fragments(
            pa.RecordBatchReader.from_batches(destination.schema, watched()),
            location.uri if head is None else head,
            mode="overwrite" if head is None else "append",
            max_bytes_per_file=_LARGEST_FILE_BYTES,
            data_storage_version=destination.storage_version,
            storage_options=location.storage_options,
            return_transaction=True,
        )
    except STORE_ERRORS as error:
        raise (
            failures[0]
            if failures
            else tables.store_error(f"Cannot write to {location.uri}", error, location)
        ) from None
    operation = transaction.operation
    if isinstance(operation, lance.LanceOperation.Overwrite):
        return list(operation.fragments), operation.new_schema
    assert head is not None
    assert isinstance(operation, lance.LanceOperation.Append)
    return list(operation.fragments), head.lance_schema


def layout_of(schema: LanceSchema) -> Layout:
    def describe(field: "LanceField", path: tuple[str, ...], kind: pa.DataType) -> Layout:
        found: Layout = {field.id(): (path, str(kind))}
        for child in field.children():  # a top-level type spells out its children's
            found |= describe(child, (*path, child.name()), kind)
        return found

    tops = zip(schema.fields(), schema.to_pyarrow(), strict=True)
    return {id_: what for f, arrow in tops for id_, what in describe(f, (f.name(),), arrow.type).items()}
