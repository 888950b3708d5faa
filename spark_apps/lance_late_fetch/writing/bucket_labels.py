"""Labels data files with their bucket. It looks at each key that is written, and trusts no plan."""

import uuid
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from lance.fragment import DataFile

from lance_late_fetch.arrow.spark_hash import buckets_of
from lance_late_fetch.reading.buckets import Buckets, Label
from lance_late_fetch.table.fields import Layout


class Labeller:
    """Serves one task. It must see each batch, in order, before the file that has it gets its label."""

    def __init__(self, buckets: Buckets | None) -> None:
        self._buckets = buckets
        self._bucket: int | None = None
        self._is_one_bucket = True
        self._run: str | None = uuid.uuid4().hex[-16:]
        self._last_key: list[pa.Array] = []
        self._files = 0

    def see(self, batch: pa.RecordBatch) -> None:
        buckets = self._buckets
        if buckets is None or not (self._is_one_bucket and batch.num_rows):
            return
        keys = buckets.keys_in(batch)
        found = buckets_of(keys, buckets.count)
        if self._bucket is None:
            self._bucket = int(found[0])
        self._is_one_bucket = bool((found == self._bucket).all())
        if self._last_key:
            keys = [pa.concat_arrays(pair) for pair in zip(self._last_key, keys, strict=True)]
        if self._run and not _is_sorted(keys):
            self._run = None
        self._last_key = [column[-1:] for column in keys]

    def label(self, file: DataFile, layout: Layout) -> str:
        """Returns a part of the next file's name. `layout` has the field ids that the file uses."""
        if self._buckets is None or self._bucket is None or not self._is_one_bucket:
            return ""
        label = Label(self._bucket, self._run, self._files)
        self._files += 1
        return self._buckets.in_name(label, file, self._buckets.field_ids(layout))


def _is_sorted(keys: Sequence[pa.Array]) -> bool:
    """As in Spark, null comes first, and text is ordered by its bytes."""
    is_tied = None
    for column in keys:
        before = column[:-1]
        after = column[1:]
        falls = pc.greater(before, after)
        is_equal = pc.equal(before, after)
        if column.null_count:
            falls = pc.coalesce(falls, before.is_valid())
            is_equal = pc.coalesce(is_equal, pc.and_(before.is_null(), after.is_null()))
        if is_tied is not None:
            falls = pc.and_(is_tied, falls)
            is_equal = pc.and_(is_tied, is_equal)
        if falls.true_count:
            return False
        is_tied = is_equal
    return True
