"""How Lance chooses a page's encoding. Rows that it would store in a better way are not copied."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lance_late_fetch.arrow.byte_arrays import joined_bytes
from lance_late_fetch.arrow.value_hashes import as_binary
from lance_late_fetch.reading.row_sizes import NARROW_BYTES
from lance_late_fetch.writing.splice.codec import Codec, Compression
from lance_late_fetch.writing.splice.new_page import NewPage
from lance_late_fetch.writing.splice.source_rows import KnownPage

#: Lance compresses no page that is smaller than this, and uses zstd or LZ4 only if one value is larger.
_COMPRESSED_FROM_BYTES = 32 << 10
_FEWEST_DICTIONARY_ROWS = 100
_SPREAD_BYTES = 24
_LAST_BYTES = 8
_COMPRESSION_SETTING = b"lance-encoding:compression"


def is_too_small_to_compress(source: KnownPage) -> bool:
    """Whether Lance has left a page uncompressed because of its size."""
    if not source.codec.length_bytes or source.codec.compression is not Compression.NONE:
        return False
    return source.page.sizes[0] < _COMPRESSED_FROM_BYTES


def would_store_alike(column: pa.Field, pages: Sequence[NewPage], values: pa.LargeBinaryArray) -> bool:
    """Whether Lance would store the values much as these pages do."""
    codec = pages[0].codec
    if codec.value_bytes:
        return bool(values.null_count < len(values))
    largest = max(page.sizes.max() for page in pages)
    if largest < NARROW_BYTES:
        return False
    if _has_unwanted_compression(column, pages, largest):
        return False
    return not _gains_by_a_dictionary(values, codec)


def _has_unwanted_compression(column: pa.Field, pages: Sequence[NewPage], largest: float) -> bool:
    """Whether some pages have zstd or LZ4, where Lance would use it for none of the rows or for all of them."""
    general = sum(len(page.data) for page in pages if page.codec.compression is Compression.GENERAL)
    is_asked_for = _COMPRESSION_SETTING in (column.metadata or {})
    if not general or is_asked_for:
        return False
    total = sum(len(page.data) for page in pages)
    return largest <= _COMPRESSED_FROM_BYTES or general < 0.9 * total


def _gains_by_a_dictionary(values: pa.LargeBinaryArray, codec: Codec) -> bool:
    """Lance uses a compressed dictionary if fewer than about half the rows, nulls included, are distinct."""
    if len(values) < _FEWEST_DICTIONARY_ROWS:
        return False
    present = values.drop_null()
    too_many = 0.55 * len(values)
    if len(pc.binary_length(present).unique()) >= too_many:  # their lengths alone tell them apart
        return False
    distinct = _count_distinct(present)
    has_repeats = distinct < 0.95 * len(present)
    has_more_to_save = has_repeats or codec.compression is Compression.NONE
    return distinct < too_many and has_more_to_save


def _count_distinct(values: pa.LargeBinaryArray) -> int:
    """A value's length and a few of its bytes tell it from the others well enough."""
    lengths = pc.binary_length(values).to_numpy()[:, None]
    stops = np.cumsum(lengths)[:, None]
    spread = stops - lengths + lengths * np.arange(_SPREAD_BYTES) // _SPREAD_BYTES
    last = stops - np.minimum(np.arange(1, _LAST_BYTES + 1), lengths)
    sampled = joined_bytes(values)[np.hstack([spread, last])]
    return len(as_binary(np.hstack([sampled, lengths.view(np.uint8)])).unique())
