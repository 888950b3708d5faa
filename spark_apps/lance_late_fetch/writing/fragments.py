"""Has Lance write rows as fragments that no version refers to yet."""

import itertools
import tempfile
import uuid
from collections.abc import Iterable, Iterator

import lance
import pyarrow as pa
from lance.file import LanceFileWriter
from lance.fragment import DataFile, FragmentMetadata, write_fragments
from lance.schema import LanceSchema

from lance_late_fetch.errors import TransientError
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.table import layout
from lance_late_fetch.table.fields import Layout, layout_of
from lance_late_fetch.table.own_files import own_name, purge_number, workshop
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.bucket_labels import Labeller
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.passing_errors import passing_errors_on

_LARGEST_FILE_BYTES = 4 << 30
_LEGACY_VERSION = "0.1"


def write_files(
    batches: Iterable[pa.RecordBatch], destination: Destination, labeller: Labeller | None = None
) -> tuple[list[FragmentMetadata], LanceSchema]:
    """Writes fragments, and returns them with the schema whose field ids they use."""
    store = destination.store
    head = _matching_head(destination)
    # With new columns, the files keep ids of their own, which the commit maps.
    schema = schema_for(destination) if head is None or destination.changes_columns else head.lance_schema
    if head is not None and head.data_storage_version == _LEGACY_VERSION and destination.exists:
        return _append_legacy(batches, destination, head), schema
    if layout.FOLDER in store.uri:  # a purge deletes a scratch table as a whole
        return write_as_named(batches, destination, store)[0], schema
    fragments = []
    for portion in _portions(iter(batches)):
        with workshop(store, head) as shop:
            written, own_schema = write_as_named(portion, destination, shop.store)
            with store.access("write to"):
                for file in (file for fragment in written for file in fragment.files):
                    label = labeller.label(file, layout_of(own_schema)) if labeller else ""
                    give_ids(file, layout_of(own_schema), layout_of(schema))
                    shop.deliver(file, label)
        fragments += written
    return fragments, schema


def write_as_named(
    batches: Iterable[pa.RecordBatch], destination: Destination, at: Store
) -> tuple[list[FragmentMetadata], LanceSchema]:
    """Writes fragments as for a new table, under the names that Lance gives them."""
    with passing_errors_on(destination.schema, batches, destination.store) as reader:
        transaction = write_fragments(
            reader,
            at.uri,
            mode="overwrite",
            max_bytes_per_file=_LARGEST_FILE_BYTES,
            data_storage_version=destination.file_version,
            return_transaction=True,
            **at.reaching,
        )
    assert isinstance(transaction.operation, lance.LanceOperation.Overwrite)
    return list(transaction.operation.fragments), transaction.operation.new_schema


def schema_for(destination: Destination) -> LanceSchema:
    """Returns the schema that a new table with the destination's columns would have."""
    return write_as_named([], destination, Store(TableRef(f"memory://{uuid.uuid4().hex}")))[1]


def give_ids(file: DataFile, written: Layout, wanted: Layout) -> None:
    """Gives a file the field ids of another schema. Only the manifest has to know them."""
    ids = {field.path: number for number, field in wanted.items()}
    file.fields = [ids[written[number].path] for number in file.fields]


def _matching_head(destination: Destination) -> lance.LanceDataset | None:
    if not (destination.exists or destination.replaces_schema):
        return None
    head = destination.store.head()
    stored = {field.name: field for field in head.schema}
    if not destination.changes_columns and any(
        stored.get(field.name) != field for field in destination.schema
    ):
        raise TransientError(f"The columns of {destination.store.uri} changed while this run was writing.")
    return head


def _portions(batches: Iterator[pa.RecordBatch]) -> Iterator[Iterator[pa.RecordBatch]]:
    """Cuts a stream into parts that each fill one file, so that a workshop never holds more."""

    def portion(first: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        size = 0
        for batch in itertools.chain([first], batches):
            yield batch
            size += batch.nbytes
            if size >= _LARGEST_FILE_BYTES:
                return

    return map(portion, batches)


def _append_legacy(
    batches: Iterable[pa.RecordBatch], destination: Destination, head: lance.LanceDataset
) -> list[FragmentMetadata]:
    """A file of version 0.1 has its field ids built in, so Lance must see the table itself."""
    store = destination.store
    with workshop(store, head) as shop, passing_errors_on(destination.schema, batches, store) as reader:
        fragments = write_fragments(
            reader, shop.clone(head), mode="append", max_bytes_per_file=_LARGEST_FILE_BYTES
        )
        for file in (file for fragment in fragments for file in fragment.files):
            shop.deliver(file)
    return fragments


def empty_fragment(destination: Destination) -> FragmentMetadata:
    """Writes a fragment without rows. A commit can give a new table its file version only through a data file."""
    name = own_name(uuid.uuid4().hex, purge_number(None))
    schema = destination.schema
    version = destination.file_version
    with tempfile.TemporaryDirectory() as folder, destination.store.access("write to"):
        model = lance.write_dataset(schema.empty_table(), folder, data_storage_version=version)  # type: ignore[arg-type]
        LanceFileWriter(path := f"{folder}/{layout.data_file(name)}", schema, version=version).close()
        destination.store.files.upload_file(path, layout.data_file(name))
        return FragmentMetadata(0, [DataFile.create(model, name)], 0)
