"""The worker's last step: stage the rows as fragments of the target."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import lance
import pyarrow as pa
from lance.fragment import DataFile, FragmentMetadata, write_fragments
from lance.schema import LanceSchema

from lance_late_fetch.errors import STORE_ERRORS, TransientError
from lance_late_fetch.reading.assemble import Assembler
from lance_late_fetch.spec.table import Location
from lance_late_fetch.table import pins as tables
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.transform import Rows

if TYPE_CHECKING:
    from lance.lance.schema import LanceField

#: Field id → what the field is. Data files name their columns by id alone.
Layout = dict[int, tuple[tuple[str, ...], str]]

_LARGEST_FILE_BYTES = 4 << 30


@dataclass(frozen=True)
class Staged:
    """What one task wrote. No reader sees it before the driver commits."""

    fragments: list[FragmentMetadata]
    layout: Layout
    rows_received: int
    #: Differs from the rows received if a transform adds or drops rows.
    rows_produced: int
    #: (address column, source column) → the bytes taken.
    fetched: dict[tuple[str, str], int]

    @property
    def fetched_bytes(self) -> int:
        return sum(self.fetched.values())

    @property
    def rows(self) -> int:
        return sum(fragment.physical_rows for fragment in self.fragments)

    @property
    def written_bytes(self) -> int:
        return sum(file.file_size_bytes or 0 for file in self.files)

    @property
    def files(self) -> list[DataFile]:
        return [file for fragment in self.fragments for file in fragment.files]


def stage(
    batches: Iterable[pa.RecordBatch],
    assembler: Assembler,
    destination: Destination,
    transform: Callable[[Rows], Rows] | None = None,
    on_progress: Callable[[int, int], None] = lambda rows, size: None,
) -> Staged:
    done = produced = 0

    def arranged() -> Iterator[pa.RecordBatch]:
        nonlocal done, produced
        for assembled in assembler.assemble(batches):
            rows = transform(assembled) if transform else assembled
            produced += rows.count
            if rows.count:
                yield from destination.arrange(rows.columns, rows.count)
            done += assembled.count
            on_progress(done, sum(assembler.fetched.values()))

    fragments, schema = write_files(arranged(), destination)
    return Staged(fragments, layout_of(schema), assembler.rows_received, produced, assembler.fetched)


def write_files(
    batches: Iterable[pa.RecordBatch], destination: Destination
) -> tuple[list[FragmentMetadata], LanceSchema]:
    """Writes fragments, and returns them with the schema whose field ids they use."""
    location = destination.location
    head = tables.open_latest(location) if destination.exists else None
    if head is not None and not all(field in list(head.schema) for field in destination.schema):
        raise TransientError(f"The columns of {location.uri} changed while this run was writing.")
    with passing_errors_on(destination.schema, batches, location) as reader:
        transaction = write_fragments(
            reader,
            location.uri if head is None else head,
            mode="overwrite" if head is None else "append",
            max_bytes_per_file=_LARGEST_FILE_BYTES,
            data_storage_version=destination.storage_version,
            storage_options=location.storage_options,
            return_transaction=True,
        )
    operation = transaction.operation
    if isinstance(operation, lance.LanceOperation.Overwrite):
        return list(operation.fragments), operation.new_schema
    assert head is not None
    assert isinstance(operation, lance.LanceOperation.Append)
    return list(operation.fragments), head.lance_schema


@contextmanager
def passing_errors_on(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], location: Location
) -> Iterator[pa.RecordBatchReader]:
    """Lance reduces an exception from its input to a line of text, so the original is raised again."""
    failures = []

    def watched() -> Iterator[pa.RecordBatch]:
        try:
            yield from batches
        except BaseException as error:
            failures.append(error)
            raise

    try:
        yield pa.RecordBatchReader.from_batches(schema, watched())
    except STORE_ERRORS as error:
        failures.append(tables.store_error(f"Cannot write to {location.uri}", error, location))
        raise failures[0] from None


def layout_of(schema: LanceSchema) -> Layout:
    def describe(field: "LanceField", path: tuple[str, ...], kind: pa.DataType) -> Layout:
        found: Layout = {field.id(): (path, str(kind))}
        for child in field.children():  # a top-level type spells out its children's
            found |= describe(child, (*path, child.name()), kind)
        return found

    tops = zip(schema.fields(), schema.to_pyarrow(), strict=True)
    return {id_: what for f, arrow in tops for id_, what in describe(f, (f.name(),), arrow.type).items()}
