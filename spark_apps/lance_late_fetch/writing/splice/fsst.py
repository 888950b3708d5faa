"""FSST symbol tables. FSST compresses text by giving one-byte codes to up to 255 symbols of up to 8 bytes.

A page has one table:

    [count of symbols] [2 bytes for the encoder] [1 if the page is compressed, else 0] "TSSF"
    [8 bytes for each symbol]
    [each symbol's length]
    [zeros, up to a fixed size]
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_late_fetch.writing.splice.outcome import DAMAGED, NotCopied

_TABLE_BYTES = 2312
_COUNT_AT = 0
_IS_COMPRESSED_AT = 3
_MAGIC_AT = 4
_MAGIC = b"TSSF"
_HEADER_BYTES = 8
_SYMBOL_BYTES = 8
_CODES = 256
#: The byte after this code stands for itself.
_ESCAPE = 255


class Blanked(NamedTuple):
    table: bytes
    #: The size of the values in memory.
    decoded_bytes: int


def is_known_table(table: bytes) -> bool:
    if len(table) != _TABLE_BYTES:
        return False
    return table[_MAGIC_AT:_HEADER_BYTES] == _MAGIC and table[_IS_COMPRESSED_AT] in (0, 1)


def blank_unused_symbols(table: bytes, codes: NDArray[np.uint8], ends: NDArray[np.int64]) -> Blanked:
    """Returns a table with only the symbols that some values use. `ends` says where each value ends in `codes`.

    The symbols are pieces of all the rows of the source's page, and no piece of a dropped row may be kept.
    """
    count = table[_COUNT_AT]
    if not table[_IS_COMPRESSED_AT]:
        return Blanked(_blanked(table, np.zeros(count, np.uint8)), len(codes))
    escapes = _escapes(codes)
    if np.isin(ends - 1, escapes).any():  # a value ends before the byte that it escapes
        raise NotCopied(DAMAGED)
    escaped = codes[escapes + 1]
    uses = np.bincount(codes, minlength=_CODES) - np.bincount(escaped, minlength=_CODES)
    if uses[count:_ESCAPE].any():  # a code has no symbol
        raise NotCopied(DAMAGED)
    is_used = uses[:count] > 0
    all_lengths = np.frombuffer(table, np.uint8, count, offset=_HEADER_BYTES + _SYMBOL_BYTES * count)
    lengths = np.where(is_used, all_lengths, 0)
    if (lengths > _SYMBOL_BYTES).any() or (lengths[is_used] == 0).any():
        raise NotCopied(DAMAGED)
    decoded_bytes = int(uses[:count] @ lengths) + len(escapes)
    return Blanked(_blanked(table, lengths), decoded_bytes)


def _escapes(codes: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Returns the positions of the escapes. In a run of 255s, every other one is an escaped byte instead."""
    marks = np.flatnonzero(codes == _ESCAPE)
    places = np.arange(len(marks))
    starts_run = np.diff(marks, prepend=-2) > 1
    run_starts = np.maximum.accumulate(np.where(starts_run, places, 0))
    return np.asarray(marks[(places - run_starts) % 2 == 0])


def _blanked(table: bytes, lengths: NDArray[np.uint8]) -> bytes:
    """Returns the table with each symbol cut to a length. A symbol that is cut to nothing becomes a zero byte."""
    count = len(lengths)
    symbols = np.frombuffer(table, np.uint8, _SYMBOL_BYTES * count, offset=_HEADER_BYTES)
    is_kept = np.arange(_SYMBOL_BYTES) < lengths[:, None]
    kept = np.where(is_kept, symbols.reshape(count, _SYMBOL_BYTES), 0).astype(np.uint8)
    header = bytes([count, 0, 0, table[_IS_COMPRESSED_AT]]) + _MAGIC
    blanked = header + kept.tobytes() + lengths.clip(1).astype(np.uint8).tobytes()
    return blanked.ljust(_TABLE_BYTES, b"\0")
