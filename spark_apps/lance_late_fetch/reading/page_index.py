"""Reads the index at the end of a Lance data file, which says where each column's pages are and how they are encoded.

A file ends with each column's metadata, a table of where those lie, a table of its global buffers, and the footer.
"""

import struct
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import lance
from lance.fragment import DataFile

from lance_late_fetch.reading import field_numbers as pb
from lance_late_fetch.reading.protobuf import Message
from lance_late_fetch.spec.table import clean_uri
from lance_late_fetch.table import layout
from lance_late_fetch.table.store import Store

FOOTER = struct.Struct("<QQQIIHH4s")
#: An entry in the table of columns or of global buffers: a start and a length.
TABLE_ENTRY = struct.Struct("<QQ")
_TAIL_BYTES = 64 << 10


class Footer(NamedTuple):
    """The fields of `FOOTER`."""

    metadata_start: int
    column_table_start: int
    buffer_table_start: int
    buffer_count: int
    column_count: int
    major_version: int
    minor_version: int
    magic: bytes = b"LANC"


class PageKind(Enum):
    """The layouts of file versions 2.1 and later, by their field numbers in Lance's `PageLayout`."""

    #: Small values in compressed chunks, or indices into a dictionary.
    MINI_BLOCK = 1
    #: One value, or only nulls.
    CONSTANT = 2
    #: Wide values, each stored whole.
    FULL_ZIP = 3
    OTHER = 0


@dataclass(frozen=True)
class StoredFile:
    """A data file, in the table's own folder or under another base path."""

    store: Store
    path: str
    described: DataFile

    @cached_property
    def size(self) -> int:
        return self.described.file_size_bytes or self.store.files.size(self.path)

    def read(self, start: int, length: int) -> bytes:
        if not 0 <= start <= start + length <= self.size:
            raise ValueError(f"The index of {self.path} points outside the file, so it is damaged")
        if not length:
            return b""
        return self.store.files.read_range(self.path, start, length)


@dataclass(frozen=True)
class Page:
    file: StoredFile
    first_row: int
    rows: int
    #: Where each of its buffers starts in the file, and its size.
    offsets: list[int]
    sizes: list[int]
    encoding: bytes

    def buffer(self, number: int) -> bytes:
        return self.file.read(self.offsets[number], self.sizes[number])

    @cached_property
    def any_encoding(self) -> Message:
        """A `PageLayout`, or in file version 2.0 an `ArrayEncoding`, in a protobuf `Any`."""
        return Message(self.encoding).message(pb.Encoding.DIRECT, pb.DirectEncoding.ENCODING)

    @cached_property
    def kind(self) -> PageKind:
        if not self.any_encoding.data(pb.Any.TYPE_URL).endswith(b".PageLayout"):
            return PageKind.OTHER
        layouts = self.any_encoding.message(pb.Any.VALUE)
        return next((kind for kind in PageKind if kind.value in layouts), PageKind.OTHER)

    @cached_property
    def layout(self) -> Message:
        """The `MiniBlockLayout`, `FullZipLayout` or other message that goes with its kind."""
        return self.any_encoding.message(pb.Any.VALUE, self.kind.value)


class DataFiles:
    """Finds the data files of one version. A branch or a shallow clone has them in another table's folder."""

    def __init__(self, dataset: lance.LanceDataset, store: Store) -> None:
        self._store = store
        self._dataset = dataset

    def locate(self, file: DataFile) -> StoredFile:
        if file.base_id is None:
            store = self._store
            is_table = True
        else:
            store, is_table = self._bases[file.base_id]
        if is_table:
            return StoredFile(store, layout.data_file(file.path), file)
        return StoredFile(store, file.path, file)

    @cached_property
    def _bases(self) -> dict[int, tuple[Store, bool]]:
        """Each base path, and whether it is a table's folder."""
        bases = self._dataset.base_paths().items()
        return {
            number: (self._store.beside(clean_uri(base.path)), base.is_dataset_root) for number, base in bases
        }


def read_pages(file: StoredFile, field_ids: Collection[int]) -> dict[int, list[Page]]:
    """Returns the pages of each field that is in the file. A file of version 0.1 has no page index."""
    described = file.described
    columns = {
        field: column
        for field, column in zip(described.fields, described.column_indices, strict=False)
        if field in field_ids and column >= 0
    }
    if not columns or described.file_major_version < 2:
        return {}
    size = file.size
    start = max(0, size - _TAIL_BYTES)
    tail = file.read(start, size - start)
    footer = Footer(*FOOTER.unpack(tail[-FOOTER.size :]))
    if footer.metadata_start < start:
        tail = file.read(footer.metadata_start, start - footer.metadata_start) + tail
        start = footer.metadata_start
    found = {}
    for field, column in columns.items():
        entry = footer.column_table_start + TABLE_ENTRY.size * column
        if footer.column_table_start < start or entry + TABLE_ENTRY.size > size:
            raise ValueError(f"The footer of {file.path} is damaged")
        position, length = TABLE_ENTRY.unpack_from(tail, entry - start)
        in_tail = position - start
        found[field] = _pages_in(Message(tail[in_tail : in_tail + length]), file)
    return found


def _pages_in(column_metadata: Message, file: StoredFile) -> list[Page]:
    pages = []
    first_row = 0
    for page in column_metadata.messages(pb.ColumnMetadata.PAGES):
        rows = page.number(pb.Page.LENGTH)
        offsets = page.numbers(pb.Page.BUFFER_OFFSETS)
        sizes = page.numbers(pb.Page.BUFFER_SIZES)
        pages.append(Page(file, first_row, rows, offsets, sizes, page.data(pb.Page.ENCODING)))
        first_row += rows
    return pages
