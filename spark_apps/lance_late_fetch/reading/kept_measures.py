"""Keeps the digests and lengths that a scan makes of a heavy column in the cache of hashes.

Each is a kind of hash: a byte that says whether the value is null, and then the measure's own bytes.
"""

import binascii
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lance_late_fetch.arrow.value_hashes import Digests
from lance_late_fetch.reading.addresses import Addresses
from lance_late_fetch.reading.hash_cache import ColumnHashes, HashKind
from lance_late_fetch.reading.source import Table
from lance_late_fetch.table.store import Store


@dataclass(frozen=True)
class Measure:
    """A digest as hexadecimal text, or a length as an int32. It is null exactly where the value is."""

    name: str
    type: pa.DataType
    #: Its bytes in the cache.
    width: int
    #: Gets the column and what is derived from it, by name.
    compute: Callable[[Mapping[str, pa.Array]], pa.Array]
    #: Expressions of the column that Lance computes for it.
    derived: dict[str, str]

    @property
    def kind(self) -> HashKind:
        return HashKind(self.name, 1 + self.width, self._packed, self.derived)

    def unpacked(self, packed: Digests) -> pa.Array:
        is_null = packed[:, 0].astype(bool)
        content = packed[:, 1:].tobytes()
        if self.type != pa.string():
            return pa.array(np.frombuffer(content, "<i4"), self.type, mask=is_null)
        digits = pa.py_buffer(binascii.hexlify(content))
        array = pa.Array.from_buffers(pa.binary(2 * self.width), len(packed), [None, digits])
        return pc.if_else(is_null, None, array.cast(pa.binary()).cast(pa.string()))

    def _packed(self, taken: Mapping[str, pa.Array]) -> Digests:
        array = self.compute(taken)
        if self.type == pa.string():
            content = bytes.fromhex("".join(array.fill_null("00" * self.width).to_pylist()))
        else:
            content = array.fill_null(0).to_numpy().astype("<i4").tobytes()
        is_null = array.is_null().cast(pa.uint8()).to_numpy()
        return np.column_stack([is_null, np.frombuffer(content, np.uint8).reshape(-1, self.width)])


class KeptMeasures:
    """The measures of one column, for one task."""

    def __init__(self, table: Table, column: str, measures: Sequence[Measure], kept_in: Store) -> None:
        self._measures = measures
        self._hashes = ColumnHashes(table, column, [measure.kind for measure in measures], kept_in)

    def at(self, addresses: Addresses) -> tuple[dict[str, pa.Array], pa.Array]:
        """Returns each measure by its name, and where the values are null."""
        pairs = zip(self._measures, self._hashes.at(addresses), strict=True)
        arrays = {measure.name: measure.unpacked(packed) for measure, packed in pairs}
        return arrays, arrays[self._measures[0].name].is_null()

    def save(self) -> None:
        """Keeps what is new. It never raises."""
        self._hashes.save()
