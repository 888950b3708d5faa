"""The buffers of an array of strings or binaries, as NumPy sees them. No value is copied."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types


def bounds_of(values: pa.Array) -> NDArray[np.int64]:
    """Returns where each value starts in the array's data buffer, and where the last one ends."""
    if not len(values):
        return np.zeros(1, np.int64)
    is_large = types.is_large_binary(values.type) or types.is_large_string(values.type)
    width = np.dtype(np.int64 if is_large else np.int32)
    offsets = np.frombuffer(values.buffers()[1], width, len(values) + 1, values.offset * width.itemsize)
    return offsets.astype(np.int64, copy=False)


def joined_bytes(values: pa.Array) -> NDArray[np.uint8]:
    """Returns the bytes of all values."""
    bounds = bounds_of(values)
    return np.frombuffer(values.buffers()[2] or b"", np.uint8)[bounds[0] : bounds[-1]]


def back_to_back(data: pa.Buffer | None, bounds: NDArray[np.int64]) -> pa.LargeBinaryArray:
    """Returns the values that lie between some bounds in a buffer."""
    offsets = pa.py_buffer(np.ascontiguousarray(bounds, np.int64))
    return pa.Array.from_buffers(
        pa.large_binary(), len(bounds) - 1, [None, offsets, data or pa.py_buffer(b"")]
    )
