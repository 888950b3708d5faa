"""The last step of a worker: it writes its rows as fragments that no version refers to yet."""

import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import lance
import pyarrow as pa
from lance.file import LanceFileWriter
from lance.fragment import DataFile, FragmentMetadata, write_fragments
from lance.schema import LanceSchema

from lance_late_fetch.errors import STORE_ERRORS, JobError, TransientError, brief
from lance_late_fetch.reading.assemble import Assembler, Rows
from lance_late_fetch.reading.partition import distinct_rows
from lance_late_fetch.table import lance_errors, layout
from lance_late_fetch.table.fields import Layout, layout_of
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.destination import Destination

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
    #: By the values of `Destination.counted_by`.
    rows_by_partition: Counter[tuple[object, ...]]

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
    counts: Counter[tuple[object, ...]] = Counter()

    def arranged() -> Iterator[pa.RecordBatch]:
        nonlocal done, produced
        for assembled in assembler.assemble(batches):
            rows = transform(assembled) if transform else assembled
            produced += rows.count
            for batch in destination.arrange(rows.columns, rows.count) if rows.count else ():
                if destination.counted_by:
                    keys, sizes = distinct_rows(batch, destination.counted_by)
                    counts.update(
                        {tuple(key.values()): size for key, size in zip(keys.to_pylist(), sizes, strict=True)}
                    )
                yield batch
            done += assembled.count
            on_progress(done, sum(assembler.fetched.values()))

    fragments, schema = write_files(arranged(), destination)
    return Staged(fragments, layout_of(schema), assembler.rows_received, produced, assembler.fetched, counts)


def write_files(
    batches: Iterable[pa.RecordBatch], destination: Destination
) -> tuple[list[FragmentMetadata], LanceSchema]:
    """Writes fragments, and returns them with the schema whose field ids they use."""
    store = destination.store
    # An append takes the table's field ids. With new columns, the files get ids of their own, which the commit maps.
    head = store.head() if destination.exists and not destination.additions else None
    if head is not None:
        stored = {field.name: field for field in head.schema}
        if any(stored.get(field.name) != field for field in destination.schema):
            raise TransientError(f"The columns of {store.uri} changed while this run was writing.")
    with passing_errors_on(destination.schema, batches, store) as reader:
        transaction = write_fragments(
            reader,
            store.uri if head is None else head,
            mode="overwrite" if head is None else "append",
            max_bytes_per_file=_LARGEST_FILE_BYTES,
            data_storage_version=destination.file_version if head is None else None,
            storage_options=store.storage_options,
            return_transaction=True,
        )
    operation = transaction.operation
    if isinstance(operation, lance.LanceOperation.Overwrite):
        return list(operation.fragments), operation.new_schema
    assert head is not None
    assert isinstance(operation, lance.LanceOperation.Append)
    return list(operation.fragments), head.lance_schema


def empty_fragment(destination: Destination) -> FragmentMetadata:
    """Writes a fragment without rows. A commit can give a new table its file version only through a data file."""
    name, schema, version = f"{uuid.uuid4()}.lance", destination.schema, destination.file_version
    with tempfile.TemporaryDirectory() as folder, destination.store.access("write to"):
        model = lance.write_dataset(schema.empty_table(), folder, data_storage_version=version)  # type: ignore[arg-type]
        LanceFileWriter(path := f"{folder}/{layout.data_file(name)}", schema, version=version).close()
        destination.store.files.upload_file(path, layout.data_file(name))
        return FragmentMetadata(0, [DataFile.create(model, name)], 0)


@contextmanager
def passing_errors_on(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], store: Store
) -> Iterator[pa.RecordBatchReader]:
    """Gives Lance a reader, and raises what its batches raised. Lance would reduce that to a line of text."""
    failures = []

    def watched() -> Iterator[pa.RecordBatch]:
        try:
            yield from batches
        except BaseException as error:
            failures.append(error)
            raise

    with store.access("write to"):
        try:
            yield pa.RecordBatchReader.from_batches(schema, watched())
        except STORE_ERRORS as error:
            if failures:
                raise failures[0] from None
            if lance_errors.is_invalid(error):
                raise JobError(f"{store.uri} cannot hold the result. {brief(error)}") from None
            raise


def require_rows(produced: int, written: int) -> None:
    if written != produced:
        raise TransientError(
            f"The query produced {produced} rows but {written} were written, so nothing "
            "was published. A query that is not deterministic can cause this when Spark repeats a task."
        )
