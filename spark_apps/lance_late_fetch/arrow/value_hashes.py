"""Cryptographic hashes of Arrow values and rows.

Two values of one type have the same hash only if they have the same bytes. So null, empty, NaN and the two zeros all
differ. How an array is laid out does not count: its slice, its offsets' width, a dictionary, or what lies under a null.
"""

from collections.abc import Sequence
from hashlib import sha256
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from lance_late_fetch.arrow.byte_arrays import back_to_back, bounds_of
from lance_late_fetch.arrow.cast import conform
from lance_late_fetch.arrow.types import is_bytes, is_list, is_text, plain_type

DIGEST_BYTES = 16
#: One row of bytes for each value.
Digests = NDArray[np.uint8]

_BYTES = pa.large_binary()
_EMPTY = pa.scalar(b"", _BYTES)


def digests_of(array: pa.Array) -> Digests:
    """Returns the start of each value's SHA-256. A null has zeros."""
    array = conform(array, plain_type(array.type))
    digests = _hashed(_content(array))
    digests[array.is_null().to_numpy(zero_copy_only=False)] = 0
    return digests


def hash_rows(columns: Sequence[pa.Array]) -> Digests:
    return _hashed(_joined(list(map(_framed, columns))))


def as_binary(rows: NDArray[np.generic]) -> pa.Array:
    """Returns each row of a NumPy array as one value of fixed size."""
    rows = np.ascontiguousarray(rows)
    width = rows.itemsize * int(np.prod(rows.shape[1:]))
    return pa.Array.from_buffers(pa.binary(width), len(rows), [None, pa.py_buffer(rows)])


def bytes_of(array: pa.Array) -> NDArray[np.uint8]:
    """Returns values of a fixed size as rows of bytes. Those of a null are arbitrary."""
    width = array.type.byte_width
    if not len(array) or not width:
        return np.zeros((len(array), width), np.uint8)
    return np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width).reshape(
        -1, width
    )


def _hashed(values: pa.Array) -> Digests:
    data = memoryview(values.buffers()[2] or b"")
    bounds = bounds_of(values).tolist()
    whole = b"".join([sha256(data[start:stop]).digest() for start, stop in pairwise(bounds)])
    return np.frombuffer(whole, np.uint8).reshape(len(values), sha256().digest_size)[:, :DIGEST_BYTES].copy()


def _framed(array: pa.Array) -> pa.Array:
    """Returns each value's length and content, so that values which follow each other cannot run together."""
    array = conform(array, plain_type(array.type))
    content = _content(array)
    lengths = np.diff(bounds_of(content))
    if array.null_count:
        lengths[array.is_null().to_numpy(zero_copy_only=False)] = -1
        content = pc.if_else(array.is_null(), _EMPTY, content)
    return _joined([_rows_as_bytes(lengths), content])


def _content(array: pa.Array) -> pa.Array:
    """Returns each value as bytes. Those of a null are arbitrary."""
    kind = array.type
    if types.is_null(kind) or (types.is_struct(kind) and not kind.num_fields):
        return pa.repeat(_EMPTY, len(array))
    if types.is_boolean(kind):
        return _content(array.cast(pa.uint8()))
    if _has_fixed_size(kind):
        return _rows_as_bytes(bytes_of(array))
    if is_text(kind) or is_bytes(kind):
        return array.cast(_BYTES)
    if types.is_struct(kind):
        return _joined(list(map(_framed, array.flatten())))
    if types.is_map(kind):
        entries = pa.field("entries", pa.struct([kind.key_field, kind.item_field]), nullable=False)
        return _content(array.view(pa.list_(entries)))
    if is_list(kind):
        return _list_content(array)
    raise TypeError(f"Values of type {kind} cannot be hashed")


def _list_content(array: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    bounds = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    items = array.flatten()
    items = conform(items, plain_type(items.type))
    if not _has_fixed_size(items.type):
        framed = _framed(items)
        return back_to_back(framed.buffers()[2], bounds_of(framed)[bounds])
    # Vectors are long, so their items get no length of their own.
    values = bytes_of(items)
    is_null = items.is_null().to_numpy(zero_copy_only=False)
    null_marks = pa.repeat(_EMPTY, len(array))
    if items.null_count:
        values = np.where(is_null[:, None], np.uint8(0), values)
        has_null = np.diff(np.concatenate([[0], np.cumsum(is_null)])[bounds]) > 0
        null_marks = pc.if_else(has_null, back_to_back(pa.py_buffer(is_null), bounds), _EMPTY)
    content = back_to_back(pa.py_buffer(np.ascontiguousarray(values)), bounds * items.type.byte_width)
    return _joined([_rows_as_bytes(np.diff(bounds)), content, null_marks])


def _has_fixed_size(kind: pa.DataType) -> bool:
    if types.is_null(kind) or types.is_boolean(kind):
        return False
    return bool(types.is_primitive(kind) or types.is_decimal(kind) or types.is_fixed_size_binary(kind))


def _rows_as_bytes(rows: NDArray[np.generic]) -> pa.Array:
    values = as_binary(rows)
    return back_to_back(values.buffers()[1], np.arange(len(rows) + 1) * values.type.byte_width)


def _joined(parts: Sequence[pa.Array]) -> pa.Array:
    return pc.binary_join_element_wise(*parts, _EMPTY)
