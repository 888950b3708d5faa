"""Finds the wanted rows in the source's data files, and reads them as they are stored."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from lance.fragment import DataFile, FragmentMetadata
from numpy.typing import NDArray

from lance_late_fetch.arrow.byte_arrays import back_to_back
from lance_late_fetch.reading.addresses import NO_ROW, OFFSET_MASK, Addresses
from lance_late_fetch.reading.assemble import Lookup
from lance_late_fetch.reading.byte_ranges import Ranges, cut, read_ranges
from lance_late_fetch.reading.page_index import DataFiles, Page, read_pages
from lance_late_fetch.table.fields import top_field
from lance_late_fetch.table.fragments import fragment_at
from lance_late_fetch.writing.splice.codec import Codec, codec_of, has_null_marks
from lance_late_fetch.writing.splice.outcome import DAMAGED, NotCopied

Integers = NDArray[np.int64]

#: In place of a page's number: the row has no address, or its page cannot be copied from.
_NULL_ROW = -1
UNKNOWN_ROW = -2
#: Rows that are wanted in another order than the source's are read this many bytes ahead.
_BUFFER_BYTES = 256 << 20


class KnownPage(NamedTuple):
    page: Page
    codec: Codec


class _RowsInPage(NamedTuple):
    page: Page
    #: Positions among the wanted rows.
    rows: Integers


class _PageIndex(NamedTuple):
    codec: Codec
    #: Where each row starts in the page's first buffer, and where the last one ends.
    bounds: Integers


class _Buffered(NamedTuple):
    """Some of the wanted rows, in the source's order."""

    rows: slice
    #: As they are stored, without their marks for null.
    values: pa.LargeBinaryArray
    #: For each of the rows, its place among the values, or null. None if the values are just these rows.
    places: pa.Int64Array | None
    is_damaged: NDArray[np.bool_]


class SourceRows:
    """The wanted rows of one source column, in the order in which they are written."""

    def __init__(self, lookup: Lookup, addresses: Addresses, version: tuple[int, int]) -> None:
        """Only files of the target's file `version` are copied from."""
        self.addresses = addresses
        self.version = version
        self.reader = lookup.table.reader(lookup.column)
        self.pages: list[KnownPage] = []
        #: For each row, its page's position in `pages`.
        self.page_numbers = np.where(addresses == NO_ROW, _NULL_ROW, UNKNOWN_ROW)
        #: For each row, its size on disk. It is an estimate if the page is not known.
        self.lengths = np.zeros(len(addresses), np.int64)
        #: For each row, where it starts in its file.
        self._starts = np.zeros(len(addresses), np.int64)
        self._dataset = lookup.table.open()
        self._store = lookup.table.store
        self._files = DataFiles(self._dataset, self._store)
        self._field_id = top_field(self._dataset.lance_schema, lookup.column).id()
        self._locate_rows()
        self._buffered: _Buffered | None = None
        self._is_in_order = bool((np.diff(addresses[self.page_numbers >= 0]) >= 0).all())
        self._ends = np.cumsum(self.lengths)
        self._has_null_marks = np.array([has_null_marks(page) for page, _ in self.pages], bool)
        self._value_bytes = np.array([codec.value_bytes for _, codec in self.pages], np.int64)

    def values(self, rows: slice) -> pa.LargeBinaryArray:
        """Returns rows as they are stored, without their marks for null. Ask for them in their order."""
        if self._buffered is None or rows.stop > self._buffered.rows.stop:
            self._buffered = None  # so that two are never held
            self._buffered = self._read(self._with_those_ahead(rows))
        first = self._buffered.rows.start
        part = slice(rows.start - first, rows.stop - first)
        if self._buffered.is_damaged[part].any():
            raise NotCopied(DAMAGED)
        if self._buffered.places is None:
            values = self._buffered.values[part]
        else:
            values = self._buffered.values.take(self._buffered.places[part])
        if rows.stop == self._buffered.rows.stop:
            self._buffered = None
        return values

    def _with_those_ahead(self, rows: slice) -> slice:
        if self._is_in_order:
            return rows
        stop = int(np.searchsorted(self._ends, self._ends[rows.start] + _BUFFER_BYTES))
        return slice(rows.start, max(rows.stop, stop))

    def _read(self, rows: slice) -> _Buffered:
        has_page = self.page_numbers[rows] >= 0
        wanted = rows.start + np.flatnonzero(has_page)
        _, firsts, repeats = np.unique(self.addresses[wanted], return_index=True, return_inverse=True)
        distinct = wanted[firsts]
        with self._store.access("read"):
            stored = read_ranges(self._ranges_of(distinct))
        lengths = self.lengths[distinct]
        stops = np.cumsum(lengths)
        starts = stops - lengths
        pages = self.page_numbers[distinct]
        is_marked = self._has_null_marks[pages]
        if self._is_in_order and len(distinct) == len(has_page) and not is_marked.any():
            values = back_to_back(pa.py_buffer(stored), np.append(0, stops))
            return _Buffered(rows, values, None, np.zeros(len(has_page), bool))
        marks = np.where(is_marked, stored[starts], 0)
        is_sound_null = (marks == 1) & (lengths == 1 + self._value_bytes[pages])

        places = np.full(len(has_page), -1)
        places[has_page] = np.where(marks == 0, 2 * np.arange(len(distinct)), -1)[repeats]
        is_damaged = np.zeros(len(has_page), bool)
        is_damaged[has_page] = ((marks != 0) & ~is_sound_null)[repeats]
        values = cut(pa.py_buffer(stored), starts + is_marked, stops)
        return _Buffered(rows, values, pa.array(places, mask=places < 0), is_damaged)

    def _ranges_of(self, rows: Integers) -> list[Ranges]:
        """The rows are in the order of their addresses. Each stretch lies in one file, in that file's order."""
        starts = self._starts[rows]
        is_next_file = np.diff(self.addresses[rows] >> 32) != 0
        cuts = np.flatnonzero(is_next_file | (np.diff(starts) < 0)) + 1
        ranges = []
        for stretch in np.split(rows, cuts):
            page, _ = self.pages[self.page_numbers[stretch[0]]]
            ranges.append(
                Ranges(page.file, self._starts[stretch], self._starts[stretch] + self.lengths[stretch])
            )
        return ranges

    def _locate_rows(self) -> None:
        with self._store.access("read"):
            by_fragment = self._store.each(self._pages_with, self._rows_by_fragment())
            shares = [share for in_fragment in by_fragment for share in in_fragment]
            indexes = self._store.each(_index_of, [share.page for share in shares])
        for (page, rows), index in zip(shares, indexes, strict=True):
            if index is None:
                self.lengths[rows] = sum(page.sizes) // page.rows
                continue
            offsets = (self.addresses[rows] & OFFSET_MASK) - page.first_row
            self.page_numbers[rows] = len(self.pages)
            self._starts[rows] = page.offsets[0] + index.bounds[offsets]
            self.lengths[rows] = index.bounds[offsets + 1] - index.bounds[offsets]
            self.pages.append(KnownPage(page, index.codec))

    def _rows_by_fragment(self) -> list[Integers]:
        without_address = np.count_nonzero(self.addresses == NO_ROW)
        rows = np.argsort(self.addresses, kind="stable")[without_address:]
        if not len(rows):
            return []
        fragment_ids = self.addresses[rows] >> 32
        return np.split(rows, np.flatnonzero(np.diff(fragment_ids)) + 1)

    def _pages_with(self, rows: Integers) -> list[_RowsInPage]:
        """Returns the pages that hold these rows of one fragment. Empty if the fragment cannot be copied from."""
        fragment = fragment_at(self._dataset, int(self.addresses[rows[0]]) >> 32).metadata
        file = self._file_to_copy_from(fragment)
        if file is None:
            return []
        pages = read_pages(self._files.locate(file), [self._field_id]).get(self._field_id, [])
        if sum(page.rows for page in pages) != fragment.physical_rows:
            return []
        offsets = self.addresses[rows] & OFFSET_MASK
        if offsets[-1] >= fragment.physical_rows:
            return []
        shares = np.split(rows, np.searchsorted(offsets, [page.first_row for page in pages[1:]]))
        return [_RowsInPage(page, share) for page, share in zip(pages, shares, strict=True) if len(share)]

    def _file_to_copy_from(self, fragment: FragmentMetadata) -> DataFile | None:
        if any(self._field_id in overlay.data_file.fields for overlay in fragment.overlays):
            return None
        files = [file for file in fragment.files if self._field_id in file.fields]
        if len(files) != 1:
            return None
        (file,) = files
        if (file.file_major_version, file.file_minor_version) != self.version:
            return None
        return file


def _index_of(page: Page) -> _PageIndex | None:
    """Returns None if anything about the page is unexpected."""
    codec = codec_of(page)
    if codec is None:
        return None
    buffers = 2 if codec.length_bytes else 1
    if len(page.offsets) != buffers or len(page.sizes) != buffers:
        return None
    if any(offset + size > page.file.size for offset, size in zip(page.offsets, page.sizes, strict=True)):
        return None
    if codec.value_bytes:
        bounds = _fixed_bounds(page, codec)
    else:
        bounds = _stored_bounds(page)
    if bounds is None:
        return None
    return _PageIndex(codec, bounds)


def _fixed_bounds(page: Page, codec: Codec) -> Integers | None:
    width = codec.value_bytes + int(has_null_marks(page))
    if page.rows * width != page.sizes[0]:
        return None
    return np.arange(page.rows + 1) * width


def _stored_bounds(page: Page) -> Integers | None:
    data_bytes, bounds_bytes = page.sizes
    width, rest = divmod(bounds_bytes, page.rows + 1)
    if rest or width not in (1, 2, 4, 8):
        return None
    bounds = np.frombuffer(page.buffer(1), f"<u{width}").astype(np.int64)
    if bounds[0] != 0 or bounds[-1] != data_bytes or (np.diff(bounds) <= 0).any():
        return None
    return bounds
