"""How many bytes each row of a column takes on disk, told from a data file's page index.

Lance bounds a read by rows, or by a guess from the rows before, so a few huge values among small ones
exhaust memory. These figures only size batches: an error in them cannot change a result.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from lance.file import LanceFileSession
from lance.fragment import DataFile, FragmentMetadata
from numpy.typing import NDArray

from lance_late_fetch.table.store import Store

Sizes = NDArray[np.float32]

_FOOTER = struct.Struct("<QQQIIHH4s")
_TAIL_BYTES = 64 << 10
_LENGTH_DELIMITED = 2


@dataclass(frozen=True)
class _Page:
    rows: int
    offsets: list[int]
    sizes: list[int]


def stored_sizes(store: Store, fragment: FragmentMetadata, field_ids: set[int]) -> Sizes:
    """Bytes per physical row, summed over the fields."""
    files = store.files
    total = np.zeros(fragment.physical_rows, np.float32)
    for data_file in fragment.files:
        if field_ids.isdisjoint(data_file.fields):
            continue
        if data_file.file_major_version < 2 or data_file.base_id is not None:
            total += (data_file.file_size_bytes or 0) / max(len(total), 1)
            continue
        path = f"data/{data_file.path}"
        for pages in _columns(files, path, data_file, field_ids):
            if pages and sum(page.rows for page in pages) == len(total):
                total += np.concatenate(store.each(partial(_row_sizes, files, path), pages))
            else:  # the items of a list, whose pages do not count rows
                total += sum(sum(page.sizes) for page in pages) / max(len(total), 1)
    return total


def _columns(
    files: LanceFileSession, path: str, data_file: DataFile, field_ids: set[int]
) -> Iterator[list[_Page]]:
    size = data_file.file_size_bytes or files.size(path)
    start = max(0, size - _TAIL_BYTES)
    tail = files.read_range(path, start, size - start)
    metadata_start, table_start, *_ = _FOOTER.unpack(tail[-_FOOTER.size :])
    if metadata_start < start:
        tail, start = files.read_range(path, metadata_start, start - metadata_start) + tail, metadata_start
    for field_id, column in zip(data_file.fields, data_file.column_indices, strict=True):
        if field_id in field_ids and column >= 0:
            position, length = struct.unpack_from("<QQ", tail, table_start - start + 16 * column)
            pages = map(_message, _message(tail[position - start :][:length])[2])
            yield [_Page(sum(_numbers(p[3])), _numbers(p[1]), _numbers(p[2])) for p in pages]


def _row_sizes(files: LanceFileSession, path: str, page: _Page) -> Sizes:
    """A page of wide values has a buffer of their bounds, which ends at the size of its other buffer."""
    if len(page.sizes) == 2 and page.rows:
        width, rest = divmod(page.sizes[1], page.rows + 1)
        if not rest and width in (2, 4, 8):  # file version 2.1 and later
            bounds = np.frombuffer(files.read_range(path, page.offsets[1], page.sizes[1]), f"<u{width}")
            if bounds[-1] == page.sizes[0]:
                return np.diff(bounds).astype(np.float32)
        if page.sizes[0] == 8 * page.rows:  # file version 2.0, which marks a null by adding the total
            ends = np.frombuffer(files.read_range(path, page.offsets[0], page.sizes[0]), "<u8")
            ends = ends % np.uint64(page.sizes[1] + 1)
            if ends[-1] == page.sizes[1]:
                return np.asarray(np.diff(ends.astype(np.int64), prepend=0).clip(0), np.float32)
    return np.full(page.rows, sum(page.sizes) / max(page.rows, 1), np.float32)


def _message(data: bytes) -> defaultdict[int, list[bytes]]:
    """The fields of a protobuf message. Workers have only pylance and pyarrow, so no protobuf library."""
    fields: defaultdict[int, list[bytes]] = defaultdict(list)
    at = 0
    while at < len(data):
        tag, start = _varint(data, at)
        value, at = _varint(data, start)
        if tag & 7 == _LENGTH_DELIMITED:
            start, at = at, at + value
        fields[tag >> 3].append(data[start:at])
    return fields


def _numbers(chunks: list[bytes]) -> list[int]:
    data, at, numbers = b"".join(chunks), 0, []
    while at < len(data):
        number, at = _varint(data, at)
        numbers.append(number)
    return numbers


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at
