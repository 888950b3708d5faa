"""A table's buckets, and which of its fragments are known to lie in one.

The metadata of the key's columns says how new rows are to be stored, and promises nothing. What a data file does hold
is in its name, which only a writer that has seen all its keys gives it:

    0110…-bucket5-<signature>-run<id>-2-airflow0.lance

The signature is a hash of the number of buckets, and of each key's type and place in that file. So a fragment counts
as bucket 5 only while the key is read from those very columns. The files of one run are sorted, in the order of their
numbers.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from lance.fragment import DataFile, FragmentMetadata
from numpy.typing import NDArray

from lance_late_fetch.arrow.cast import conform
from lance_late_fetch.arrow.spark_hash import buckets_of, is_hashable
from lance_late_fetch.arrow.types import spark_type
from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.table.columns import BUCKET_MARK
from lance_late_fetch.table.fields import Layout

_LABEL = re.compile(r"-bucket(\d+)-([0-9a-f]+)(?:-run([0-9a-f]+)-(\d+))?-airflow")


class Label(NamedTuple):
    """What the rows of a data file are known to be."""

    bucket: int
    #: None if they are not sorted.
    run: str | None = None
    place_in_run: int = 0


@dataclass(frozen=True)
class Buckets:
    key: tuple[pa.Field, ...]
    count: int

    @classmethod
    def of(cls, schema: pa.Schema) -> Self | None:
        """None also if a column of the key was dropped, or has got a type that cannot be hashed."""
        marked = [field for field in schema if BUCKET_MARK in (field.metadata or {})]
        marked.sort(key=lambda field: _mark_of(field)["position"])
        if not marked or not all(map(is_hashable, marked)):
            return None
        buckets = cls(tuple(marked), _mark_of(marked[0])["buckets"])
        if list(map(_mark_of, marked)) != list(map(buckets._mark, buckets.names)):
            return None
        return buckets

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.key]

    def __str__(self) -> str:
        return f"{self.count} buckets by {', '.join(self.names)}"

    def marked(self, field: pa.Field) -> pa.Field:
        """Returns a column of a new table, with the mark if it is part of the key."""
        if field.name not in self.names:
            return field
        return field.with_metadata(
            {**(field.metadata or {}), BUCKET_MARK: json.dumps(self._mark(field.name))}
        )

    def keys_in(self, batch: pa.RecordBatch) -> list[pa.Array]:
        """Returns the key's columns as Spark gets them."""
        return [conform(batch[field.name], spark_type(field.type)) for field in self.key]

    def of_rows(self, batch: pa.RecordBatch) -> NDArray[np.int32]:
        return buckets_of(self.keys_in(batch), self.count)

    def field_ids(self, layout: Layout) -> list[int]:
        ids = {place.path: number for number, place in layout.items()}
        return [ids[name,] for name in self.names]

    def in_name(self, label: Label | None, file: DataFile, key_ids: Sequence[int]) -> str:
        """Returns the label as a part of a file's name. It is empty for a file that lacks the key."""
        signature = self._signature(file, key_ids)
        if label is None or signature is None:
            return ""
        text = f"-bucket{label.bucket}-{signature}"
        if label.run is None:
            return text
        return f"{text}-run{label.run}-{label.place_in_run}"

    def label_of(self, fragment: FragmentMetadata, key_ids: Sequence[int]) -> Label | None:
        """Returns None unless the key is read from a file that was written for a bucket."""
        candidates = [*fragment.files, *(overlay.data_file for overlay in fragment.overlays)]
        files = [file for file in candidates if not set(file.fields).isdisjoint(key_ids)]
        if len(files) != 1 or files[0] not in fragment.files:
            return None
        found = _LABEL.search(files[0].path)
        if found is None or found[2] != self._signature(files[0], key_ids):
            return None
        return Label(int(found[1]), found[3], int(found[4] or 0))

    def _signature(self, file: DataFile, key_ids: Sequence[int]) -> str | None:
        """A commit may give a file other field ids, but its columns keep their places."""
        places = dict(zip(file.fields, file.column_indices, strict=False))
        if not places.keys() >= set(key_ids):
            return None
        kinds = [str(spark_type(field.type)) for field in self.key]
        return digest([self.count, kinds, [places[number] for number in key_ids]])

    def _mark(self, name: str) -> dict[str, int]:
        return {"buckets": self.count, "position": self.names.index(name), "columns": len(self.key)}


def _mark_of(field: pa.Field) -> dict[str, int]:
    mark: dict[str, int] = json.loads(field.metadata[BUCKET_MARK])
    return mark
