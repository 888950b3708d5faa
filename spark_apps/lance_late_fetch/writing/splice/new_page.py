"""Joins stored rows into a new full-zip page."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lance_late_fetch.arrow.byte_arrays import joined_bytes
from lance_late_fetch.writing.splice import fsst
from lance_late_fetch.writing.splice.codec import Codec, Compression, fsst_codec
from lance_late_fetch.writing.splice.outcome import DAMAGED, NotCopied
from lance_late_fetch.writing.splice.source_rows import Integers

Bytes = NDArray[np.uint8]

_VALID_MARK = b"\x00"
_NULL_MARK = b"\x01"


@dataclass(frozen=True)
class NewPage:
    codec: Codec
    data: Bytes
    #: Where each row starts in the data, and where the last one ends.
    bounds: Integers
    has_nulls: bool
    #: The size of each value in memory. For FSST it is an estimate, though the sum is exact.
    sizes: NDArray[np.float64]

    @property
    def rows(self) -> int:
        return len(self.sizes)

    def encoding(self) -> bytes:
        return self.codec.page_encoding(self.rows, has_nulls=self.has_nulls)

    def buffers(self) -> list[memoryview]:
        if self.codec.length_bytes:
            return [self.data.data, self.bounds.astype("<u4").view(np.uint8).data]
        return [self.data.data]


def new_page(codec: Codec, values: pa.LargeBinaryArray) -> NewPage:
    """Raises NotCopied if a value is not what the codec says."""
    is_valid = values.is_valid().to_numpy(zero_copy_only=False)
    has_nulls = values.null_count > 0
    mark_bytes = int(has_nulls)
    lengths = pc.binary_length(values).fill_null(codec.value_bytes).to_numpy()
    data = joined_bytes(_with_marks(codec, values) if has_nulls else values)
    bounds = np.append(0, np.cumsum(lengths + mark_bytes))
    sizes = lengths.astype(np.float64)
    if not codec.length_bytes:
        return NewPage(codec, data, bounds, has_nulls, sizes)

    # Each value that is not null is its length, and then that many bytes.
    starts = bounds[:-1][is_valid] + mark_bytes
    stored = lengths[is_valid] - codec.length_bytes
    _require_lengths(codec, data, starts, stored)
    sizes[is_valid] = stored
    if codec.compression is Compression.GENERAL:
        sizes[is_valid] = _decompressed_sizes(codec, data, starts, stored)
    elif codec.compression is Compression.FSST:
        codes = joined_bytes(pc.binary_replace_slice(values.drop_null(), 0, codec.length_bytes, b""))
        blanked = fsst.blank_unused_symbols(codec.symbol_table, codes, np.cumsum(stored))
        codec = fsst_codec(blanked.table, codec.length_bytes)
        sizes = sizes * blanked.decoded_bytes / max(len(codes), 1)
    return NewPage(codec, data, bounds, has_nulls, sizes)


def _with_marks(codec: Codec, values: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    marked = pc.binary_replace_slice(values, 0, 0, _VALID_MARK)
    return marked.fill_null(_NULL_MARK + bytes(codec.value_bytes))


def _require_lengths(codec: Codec, data: Bytes, starts: Integers, stored: Integers) -> None:
    """Checks that the length before each value agrees with the bounds that it was read by."""
    if (stored < 0).any():
        raise NotCopied(DAMAGED)
    if not np.array_equal(_numbers_at(data, starts, codec.length_bytes), stored):
        raise NotCopied(DAMAGED)


def _decompressed_sizes(codec: Codec, data: Bytes, starts: Integers, stored: Integers) -> Integers:
    width = codec.size_prefix_bytes
    if (stored < width).any():
        raise NotCopied(DAMAGED)
    return _numbers_at(data, starts + codec.length_bytes, width)


def _numbers_at(data: Bytes, starts: Integers, width: int) -> Integers:
    digits = data[starts[:, None] + np.arange(width)]
    return np.asarray(digits.view(f"<u{width}").ravel().astype(np.int64))
