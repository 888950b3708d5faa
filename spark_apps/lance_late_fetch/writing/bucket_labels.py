"""Labels data files with their bucket. It looks at each key that is written, and trusts no plan."""

import uuid

import pyarrow as pa
import pyarrow.compute as pc
from lance.fragment import DataFile

from lance_late_fetch.reading.buckets import Buckets, Label
from lance_late_fetch.table.fields import Layout


class Labeller:
    """Serves one task. It must see each batch, in order, before the file that has it gets its label."""

    def __init__(self, buckets: Buckets | None) -> None:
        self._buckets = buckets
        self._bucket: int | None = None
        self._is_one_bucket = True
        self._run: str | None = uuid.uuid4().hex[-16:]
        self._last_key: pa.Table | None = None
        self._files = 0

    def see(self, batch: pa.RecordBatch) -> None:
        buckets = self._buckets
        if buckets is None or not (self._is_one_bucket and batch.num_rows):
            return
        found = buckets.of_rows(batch)
        if self._bucket is None:
            self._bucket = int(found[0])
        self._is_one_bucket = bool((found == self._bucket).all())
        keys = pa.table(buckets.keys_in(batch), buckets.names)
        if self._last_key is not None:
            keys = pa.concat_tables([self._last_key, keys])
        if self._run and not _is_sorted(keys):
            self._run = None
        self._last_key = keys.take([len(keys) - 1])

    def label(self, file: DataFile, layout: Layout) -> str:
        """Returns a part of the next file's name. `layout` has the field ids that the file uses."""
        if self._buckets is None or self._bucket is None or not self._is_one_bucket:
            return ""
        label = Label(self._bucket, self._run, self._files)
        self._files += 1
        return self._buckets.in_name(label, file, self._buckets.field_ids(layout))


def _is_sorted(keys: pa.Table) -> bool:
    """As in Spark, null comes first, and text is ordered by its bytes."""
    is_tied = pa.repeat(True, len(keys) - 1)
    for column in keys.columns:
        before = column[:-1]
        after = column[1:]
        falls = pc.coalesce(pc.greater(before, after), before.is_valid())
        if pc.any(pc.and_(is_tied, falls)).as_py():
            return False
        is_equal = pc.coalesce(pc.equal(before, after), pc.and_(before.is_null(), after.is_null()))
        is_tied = pc.and_(is_tied, is_equal)
    return True
