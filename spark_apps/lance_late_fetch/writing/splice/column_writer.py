"""Appends one column's pages to a file. It copies rows as stored where it can, and has Lance encode the others."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from lance_late_fetch.arrow.cast import conform_column
from lance_late_fetch.reading import field_numbers as pb
from lance_late_fetch.reading.fetch import BATCH_BYTES, fetch_batches
from lance_late_fetch.reading.protobuf import Message, encoded, packed
from lance_late_fetch.writing.splice.codec import Codec
from lance_late_fetch.writing.splice.lance_choices import is_too_small_to_compress, would_store_alike
from lance_late_fetch.writing.splice.new_page import NewPage, new_page
from lance_late_fetch.writing.splice.outcome import NotCopied, Spliced
from lance_late_fetch.writing.splice.source_rows import UNKNOWN_ROW, Integers, KnownPage, SourceRows
from lance_late_fetch.writing.splice.tail import Tail, append_buffer, lance_writer, read_at

_PAGE_BYTES = 8 << 20
#: A page with too few rows may grow up to this size.
_LARGEST_PAGE_BYTES = 32 << 20
_FEWEST_PAGE_ROWS = 16
#: A page's bounds are written in 32 bits.
_TOO_MANY_PAGE_BYTES = 1 << 31
#: Shorter runs of rows with one codec would leave many small pages.
_SHORTEST_RUN_BYTES = 128 << 10
_MOST_ENCODED_AT_ONCE = 64 << 20


class ColumnWriter:
    def __init__(
        self, out: BinaryIO, column: pa.Field, source: SourceRows, outcome: Spliced, folder: Path
    ) -> None:
        """`folder` is for temporary files."""
        self._out = out
        self.column = column
        self.source = source
        self._outcome = outcome
        self._folder = folder
        #: Lance's `Page` messages.
        self.pages: list[bytes] = []
        #: The first row of each page, and the row after the last.
        self.page_bounds = [0]
        #: Each row's size in memory. One that Lance has encoded counts as a whole batch.
        self.sizes = np.full(len(source.addresses), float(BATCH_BYTES))
        self._codec_numbers = _codec_numbers(source.pages)
        self._is_too_small = np.array(list(map(is_too_small_to_compress, source.pages)), bool)

    @property
    def rows_written(self) -> int:
        return self.page_bounds[-1]

    def write(self) -> Iterator[int]:
        """Appends the column's pages to the file, and yields from time to time how many rows are done."""
        for rows in self._chunks():
            try:
                pages = self._copies(rows)
            except NotCopied as reason:
                self._outcome.reasons[str(reason)] += rows.stop - rows.start
                # These rows wait, because Lance chooses a better encoding if it gets many at once.
                waiting_bytes = self.source.lengths[self.rows_written : rows.stop].sum()
                if waiting_bytes > _MOST_ENCODED_AT_ONCE:
                    self._encode_up_to(rows.stop)
            else:
                self._encode_up_to(rows.start)
                self._add_copies(rows, pages)
            yield self.rows_written
        self._encode_up_to(len(self.sizes))

    def _chunks(self) -> Iterator[slice]:
        """Cuts the rows into chunks of about a page each."""
        # A null takes up a whole row in a column of fixed width.
        width = max((each.codec.value_bytes for each in self.source.pages), default=0)
        ends = np.cumsum(self.source.lengths.clip(width))
        start = 0
        while start < len(ends):
            stop = _end_of_chunk(ends, start)
            yield slice(start, stop)
            start = stop

    def _copies(self, rows: slice) -> list[NewPage]:
        """Returns the pages for some rows, one for each run of rows with the same codec."""
        numbers = self.source.page_numbers[rows]
        if (numbers == UNKNOWN_ROW).any():
            raise NotCopied("they lie in a dictionary, an overlay or another layout that is not copied")
        with_address = np.flatnonzero(numbers >= 0)
        source_pages = numbers[with_address]
        changes_codec = np.diff(self._codec_numbers[source_pages], prepend=-1) != 0
        run_starts = with_address[changes_codec]
        size = self.source.lengths[rows].sum()
        if size < max(len(run_starts), 1) * _SHORTEST_RUN_BYTES or size >= _TOO_MANY_PAGE_BYTES:
            raise NotCopied("they are too few, or too scattered, to fill pages of their own")
        if self._is_too_small[source_pages].any():
            raise NotCopied("they will compress better together")
        return self._pages_for(rows, run_starts)

    def _pages_for(self, rows: slice, run_starts: Integers) -> list[NewPage]:
        values = self.source.values(rows)
        codecs = [self.source.pages[number].codec for number in self.source.page_numbers[rows][run_starts]]
        # Rows without an address join the run before them, or else the first run.
        cuts = [0, *run_starts[1:].tolist(), len(values)]
        pages = []
        for codec, (start, stop) in zip(codecs, pairwise(cuts), strict=True):
            pages.append(new_page(codec, values[start:stop]))
        if not self.column.nullable and any(page.has_nulls for page in pages):
            raise NotCopied("the target takes no nulls")
        if not would_store_alike(self.column, pages, values):
            raise NotCopied("Lance stores such values better in another way")
        return pages

    def _add_copies(self, rows: slice, pages: Sequence[NewPage]) -> None:
        self.sizes[rows] = np.concatenate([page.sizes for page in pages])
        self._outcome.copied_bytes += round(self.sizes[rows].sum())
        for page in pages:
            self._add(page.rows, page.encoding(), page.buffers())

    def _encode_up_to(self, stop: int) -> None:
        """Has Lance decode and encode the next rows, and moves the pages that it writes into the file."""
        if self.rows_written == stop:
            return
        reader = self.source.reader
        addresses = self.source.addresses[self.rows_written : stop]
        path = self._folder / "encoded"
        schema = pa.schema([self.column])
        with lance_writer(path, schema, self.source.version) as writer:
            for _, (taken,) in fetch_batches([(reader, addresses)]):
                values = taken[reader.column]
                self._outcome.decoded_bytes += values.nbytes
                writer.write_batch(pa.record_batch([conform_column(values, self.column)], schema=schema))
        self._add_pages_of(path)

    def _add_pages_of(self, path: Path) -> None:
        (metadata,) = Tail.of(path).columns
        with path.open("rb") as file:
            for page in Message(metadata).messages(pb.ColumnMetadata.PAGES):
                offsets = page.numbers(pb.Page.BUFFER_OFFSETS)
                sizes = page.numbers(pb.Page.BUFFER_SIZES)
                buffers = [read_at(file, offset, size) for offset, size in zip(offsets, sizes, strict=True)]
                self._add(page.number(pb.Page.LENGTH), page.data(pb.Page.ENCODING), buffers)

    def _add(self, rows: int, encoding: bytes, buffers: Sequence[bytes | memoryview]) -> None:
        offsets = [append_buffer(self._out, buffer) for buffer in buffers]
        fields: dict[int, int | bytes] = {}
        if buffers:
            fields[pb.Page.BUFFER_OFFSETS] = packed(offsets)
            fields[pb.Page.BUFFER_SIZES] = packed(map(len, buffers))
        fields[pb.Page.LENGTH] = rows
        fields[pb.Page.ENCODING] = encoding
        fields[pb.Page.PRIORITY] = self.rows_written
        self.pages.append(encoded(fields))
        self.page_bounds.append(self.rows_written + rows)


def _end_of_chunk(ends: Integers, start: int) -> int:
    """Returns the row after the chunk that begins at `start`. `ends` is the running sum of the rows' sizes."""
    base = ends[start - 1] if start else 0
    usual = np.searchsorted(ends, base + _PAGE_BYTES, side="right")
    furthest = np.searchsorted(ends, base + _LARGEST_PAGE_BYTES, side="right")
    with_enough_rows = min(furthest, start + _FEWEST_PAGE_ROWS)
    stop = int(max(start + 1, usual, with_enough_rows))
    if ends[-1] - ends[stop - 1] < _PAGE_BYTES // 4:  # the rest would make a small page
        return len(ends)
    return stop


def _codec_numbers(pages: Sequence[KnownPage]) -> Integers:
    """Returns a number for each page, which is the same for those with one codec."""
    numbered: dict[Codec, int] = {}
    return np.array([numbered.setdefault(each.codec, len(numbered)) for each in pages], np.int64)
