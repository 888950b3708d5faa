"""Reads many small ranges of data files, with no work in Python for each."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_late_fetch.arrow.byte_arrays import back_to_back, joined_bytes
from lance_late_fetch.reading.page_index import StoredFile

_Integers = NDArray[np.int64]

#: So much of a file is mapped, or downloaded, at once.
_LOCAL_PORTION_BYTES = 64 << 20
_REMOTE_PORTION_BYTES = 8 << 20
#: Downloading this many unwanted bytes costs less than another request.
_GAP_BYTES = 128 << 10
#: Ranges of this size are copied one by one, which spares a second copy in memory.
_LARGE_RANGE_BYTES = 32 << 10


class Ranges(NamedTuple):
    """They are in the order of the file, and do not overlap."""

    file: StoredFile
    starts: _Integers
    stops: _Integers

    def portions(self) -> list["Ranges"]:
        size = _LOCAL_PORTION_BYTES if self.file.store.is_local else _REMOTE_PORTION_BYTES
        cuts = np.flatnonzero(np.diff(self.starts // size)) + 1
        parts = zip(np.split(self.starts, cuts), np.split(self.stops, cuts), strict=True)
        return [Ranges(self.file, starts, stops) for starts, stops in parts]


def read_ranges(wanted: Sequence[Ranges]) -> NDArray[np.uint8]:
    """Returns the bytes of all ranges, back to back. The files are those of one table."""
    portions = [portion for ranges in wanted for portion in ranges.portions()]
    bounds = np.cumsum([0, *((portion.stops - portion.starts).sum() for portion in portions)])
    data = np.empty(bounds[-1], np.uint8)

    def fill(at: int) -> None:
        _read(portions[at], data[bounds[at] : bounds[at + 1]])

    wanted[0].file.store.each(fill, range(len(portions)))
    return data


def cut(data: pa.Buffer, starts: _Integers, stops: _Integers) -> pa.LargeBinaryArray:
    """Returns an array over the buffer itself. Element `2 * n` is range `n`, and the others are the gaps."""
    bounds = np.column_stack([starts, stops]).ravel()
    if bounds[0] < 0 or bounds[-1] > data.size or (np.diff(bounds) < 0).any():
        raise ValueError("A data file is shorter than its index says, or its pages overlap, so it is damaged")
    return back_to_back(data, bounds)


def _read(ranges: Ranges, into: NDArray[np.uint8]) -> None:
    file, starts, stops = ranges
    if file.store.is_local:
        with pa.memory_map(str(Path(file.store.uri, file.path))) as mapped:
            _gather(cut(mapped.read_buffer(), starts, stops), into)
    else:
        data, places = _downloaded(ranges)
        _gather(cut(data, places, places + stops - starts), into)


def _gather(with_gaps: pa.LargeBinaryArray, into: NDArray[np.uint8]) -> None:
    wanted = np.arange(0, len(with_gaps), 2)
    if len(into) < len(wanted) * _LARGE_RANGE_BYTES:
        into[:] = joined_bytes(with_gaps.take(wanted))
        return
    done = 0
    for at in wanted:
        value = joined_bytes(with_gaps.slice(at, 1))
        into[done : done + len(value)] = value
        done += len(value)


def _downloaded(ranges: Ranges) -> tuple[pa.Buffer, _Integers]:
    """Makes one request for each span of ranges that lie close. Also returns where each range is in the buffer."""
    file, starts, stops = ranges
    starts_a_span = np.append(True, starts[1:] - stops[:-1] > _GAP_BYTES)
    span_starts = starts[starts_a_span]
    span_lengths = stops[np.append(starts_a_span[1:], True)] - span_starts
    spans = list(zip(span_starts.tolist(), span_lengths.tolist(), strict=True))
    blocks = file.store.each(lambda span: file.read(*span), spans)
    if list(map(len, blocks)) != span_lengths.tolist():
        raise ValueError(f"{file.path} is shorter than its index says, so it is damaged")
    skipped = span_starts - (np.cumsum(span_lengths) - span_lengths)
    return pa.py_buffer(b"".join(blocks)), starts - skipped[np.cumsum(starts_a_span) - 1]
