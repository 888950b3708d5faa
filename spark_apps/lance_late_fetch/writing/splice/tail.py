"""Reads and writes the end of a Lance file. `reading/page_index.py` says what lies there."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa
from lance.file import LanceFileWriter

from lance_late_fetch.reading.page_index import FOOTER, TABLE_ENTRY, Footer

_ALIGNMENT = 64


class _Place(NamedTuple):
    start: int
    length: int


@dataclass(frozen=True)
class Tail:
    """All that follows the pages of a file that Lance has just written."""

    start: int
    #: Each column's `ColumnMetadata`.
    columns: list[bytes]
    #: The first global buffer: the `FileDescriptor`, with the schema and the count of rows.
    descriptor: bytes
    other_buffers: list[bytes]
    version: tuple[int, int]

    @classmethod
    def of(cls, path: Path) -> "Tail":
        with path.open("rb") as file:
            footer = Footer(*FOOTER.unpack(read_at(file, path.stat().st_size - FOOTER.size, FOOTER.size)))
            column_places = _read_table(file, footer.column_table_start, footer.column_count)
            buffer_places = _read_table(file, footer.buffer_table_start, footer.buffer_count)
            columns = [read_at(file, *place) for place in column_places]
            descriptor, *other_buffers = [read_at(file, *place) for place in buffer_places]
        start = footer.metadata_start
        first = buffer_places[0]
        if not other_buffers and first.start + first.length == start:  # no page follows the descriptor
            start = first.start
        return cls(start, columns, descriptor, other_buffers, (footer.major_version, footer.minor_version))

    def write(self, out: BinaryIO) -> None:
        buffer_places = []
        for buffer in (self.descriptor, *self.other_buffers):
            start = append_buffer(out, buffer)
            buffer_places.append(_Place(start, len(buffer)))
        metadata_start = out.tell()
        column_places = []
        for column in self.columns:
            column_places.append(_Place(out.tell(), len(column)))
            out.write(column)
        column_table_start = _write_table(out, column_places)
        buffer_table_start = _write_table(out, buffer_places)
        footer = Footer(
            metadata_start,
            column_table_start,
            buffer_table_start,
            len(buffer_places),
            len(column_places),
            *self.version,
        )
        out.write(FOOTER.pack(*footer))


def lance_writer(path: Path, schema: pa.Schema, version: tuple[int, int]) -> LanceFileWriter:
    major, minor = version
    return LanceFileWriter(str(path), schema, version=f"{major}.{minor}")


def read_at(file: BinaryIO, start: int, length: int) -> bytes:
    file.seek(start)
    return file.read(length)


def append_buffer(out: BinaryIO, buffer: bytes | memoryview) -> int:
    """Writes a buffer at the next aligned position, and returns that position."""
    out.write(bytes(-out.tell() % _ALIGNMENT))
    start = out.tell()
    out.write(buffer)
    return start


def _read_table(file: BinaryIO, start: int, count: int) -> list[_Place]:
    data = read_at(file, start, TABLE_ENTRY.size * count)
    return [_Place(*entry) for entry in TABLE_ENTRY.iter_unpack(data)]


def _write_table(out: BinaryIO, places: list[_Place]) -> int:
    """Returns where the table starts."""
    start = out.tell()
    out.write(b"".join(TABLE_ENTRY.pack(*place) for place in places))
    return start
