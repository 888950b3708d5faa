"""Spark's `hash()` of Arrow columns: 32-bit Murmur3, with each column's hash as the seed of the next."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from lance_late_fetch.arrow.byte_arrays import bounds_of, joined_bytes
from lance_late_fetch.arrow.types import (
    has_blob,
    has_json,
    is_bytes,
    is_exact_in_spark,
    is_text,
    plain_type,
)

_Words = NDArray[np.uint32]
_Places = NDArray[np.int64]

_SEED = 42
_WORD_BYTES = 4
_DECIMAL_BYTES = 16
#: Spark holds a decimal with up to this many digits in a long.
_MOST_DIGITS_IN_A_LONG = 18


def is_hashable(field: pa.Field) -> bool:
    """Floats are not, because Spark changes them before it joins on them. Lance changes JSON as it stores it."""
    kind = plain_type(field.type)
    if has_blob(field) or has_json(field) or not is_exact_in_spark(field):
        return False
    is_number = types.is_integer(kind) or types.is_decimal(kind) or types.is_boolean(kind)
    return bool(is_number or types.is_temporal(kind) or is_text(kind) or is_bytes(kind))


def buckets_of(columns: Sequence[pa.Array], count: int) -> NDArray[np.int32]:
    """Returns `pmod(hash(columns), count)`. Each column must have its `spark_type`."""
    return spark_hash(columns) % np.int32(count)


def number_for_each_bucket(count: int) -> NDArray[np.int32]:
    """Returns an integer for each bucket, which falls into it."""
    tried = count
    while True:
        tried *= 4
        numbers = np.arange(tried, dtype=np.int32)
        found, firsts = np.unique(buckets_of([pa.array(numbers)], count), return_index=True)
        if len(found) == count:
            return numbers[firsts]


def spark_hash(columns: Sequence[pa.Array]) -> NDArray[np.int32]:
    hashes = np.full(len(columns[0]), _SEED, np.uint32)
    for column in columns:
        if not column.null_count:
            hashes = _hash(column, hashes)
            continue
        is_valid = column.is_valid().to_numpy(zero_copy_only=False)
        hashes[is_valid] = _hash(column.drop_null(), hashes[is_valid])
    return hashes.view(np.int32)


def _hash(values: pa.Array, seeds: _Words) -> _Words:
    kind = values.type
    if not len(values):
        return seeds
    if is_text(kind) or is_bytes(kind):
        return _hash_strings(values, seeds)
    if types.is_decimal(kind):
        return _hash_decimals(values, seeds)
    if kind.bit_width > 32:
        return _hash_longs(values.cast(pa.int64()).to_numpy(), seeds)
    words = values.cast(pa.int32()).to_numpy().view(np.uint32)
    return _finished(_mixed(seeds, words), _WORD_BYTES)


def _hash_longs(values: NDArray[np.int64], seeds: _Words) -> _Words:
    low = values.astype(np.uint32)
    high = (values >> 32).astype(np.uint32)
    return _finished(_mixed(_mixed(seeds, low), high), 2 * _WORD_BYTES)


def _hash_strings(values: pa.Array, seeds: _Words) -> _Words:
    bounds = bounds_of(values)
    return _hash_bytes(joined_bytes(values), bounds[:-1] - bounds[0], np.diff(bounds), seeds)


def _hash_decimals(values: pa.Array, seeds: _Words) -> _Words:
    _, data = values.buffers()
    stored = np.frombuffer(data, np.uint8, len(values) * _DECIMAL_BYTES, values.offset * _DECIMAL_BYTES)
    if values.type.precision <= _MOST_DIGITS_IN_A_LONG:
        return _hash_longs(stored.view(np.int64)[::2], seeds)
    # Java's BigInteger gives its bytes from the highest, without those that only repeat the sign.
    digits = stored.reshape(-1, _DECIMAL_BYTES)[:, ::-1].view(np.int8)
    repeats_the_sign = digits[:, :-1] == digits[:, 1:] >> 7
    skipped = np.cumprod(repeats_the_sign, axis=1).sum(axis=1)
    starts = np.arange(len(values)) * _DECIMAL_BYTES + skipped
    return _hash_bytes(digits.ravel().view(np.uint8), starts, _DECIMAL_BYTES - skipped, seeds)


def _hash_bytes(content: NDArray[np.uint8], starts: _Places, lengths: _Places, seeds: _Words) -> _Words:
    """Takes the first word of all values at once, then the second, and so on."""
    padded = np.append(content, np.zeros(_WORD_BYTES, np.uint8))
    word_at = np.ndarray(len(content), np.uint32, padded.data, strides=(1,))
    hashes = seeds.copy()
    whole_words = lengths // _WORD_BYTES
    rows = np.arange(len(starts))
    for word in range(whole_words.max()):
        rows = rows[whole_words[rows] > word]
        hashes[rows] = _mixed(hashes[rows], word_at[starts[rows] + word * _WORD_BYTES])
    # Unlike the standard Murmur3, Spark takes each byte that is left as a signed word of its own.
    rest = starts + whole_words * _WORD_BYTES
    for byte in range(_WORD_BYTES - 1):
        rows = np.flatnonzero(lengths % _WORD_BYTES > byte)
        hashes[rows] = _mixed(hashes[rows], content[rest[rows] + byte].view(np.int8).astype(np.uint32))
    return _finished(hashes, lengths.astype(np.uint32))


def _mixed(hashes: _Words, words: _Words) -> _Words:
    words = _rotated(words * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    return _rotated(hashes ^ words, 13) * np.uint32(5) + np.uint32(0xE6546B64)


def _finished(hashes: _Words, length: _Words | int) -> _Words:
    hashes = hashes ^ np.asarray(length, np.uint32)
    hashes = (hashes ^ hashes >> 16) * np.uint32(0x85EBCA6B)
    hashes = (hashes ^ hashes >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(hashes ^ hashes >> 16, np.uint32)


def _rotated(words: _Words, bits: int) -> _Words:
    return np.asarray(words << np.uint32(bits) | words >> np.uint32(32 - bits), np.uint32)
