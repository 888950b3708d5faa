"""Sorts light rows into buckets, as a merge sort whose middle step is Spark's shuffle.

1. Each task sorts its rows by bucket and key, and cuts them into small chunks.
2. Spark brings the chunks of a bucket to one task, in the order of their first keys.
3. That task merges them.

So Spark handles a row for each chunk, and no task holds a whole bucket.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lance_late_fetch.arrow.byte_arrays import back_to_back
from lance_late_fetch.arrow.spark_hash import buckets_of, number_for_each_bucket
from lance_late_fetch.arrow.types import is_bytes, is_text, spark_type
from lance_late_fetch.reading.assemble import Assembler, Output
from lance_late_fetch.reading.buckets import Buckets
from lance_late_fetch.reading.survey import HEAVY_BYTES
from lance_late_fetch.writing.destination import Destination

#: A number that Spark hashes into the chunk's bucket.
SAME_BUCKET = "same_bucket"
_CHUNK = "chunk"
_IS_LAST = "sorted_last"
_CHUNK_BYTES = 64 << 10
#: So much is sorted at once. The merge holds this, and up to one chunk for each such run in all tasks.
_RUN_BYTES = 32 << 20
_BATCH_BYTES = 4 << 20

_Batches = Iterable[pa.RecordBatch]


@dataclass(frozen=True)
class BucketSort:
    outputs: tuple[Output, ...]
    destination: Destination
    #: A light column. Within a bucket, the rows in which it is null come after all others.
    last_if_null: str | None = None

    @cached_property
    def order(self) -> pa.Schema:
        """What rows are sorted by: ascending, and with nulls first."""
        empty = [pa.array([], spark_type(field.type)) for field in self._buckets.key]
        kinds = [key.type for key in map(_sortable, empty, self._fillers)]
        fields = list(zip(self._key_names, kinds, strict=True))
        if self.last_if_null:
            fields.insert(0, (_IS_LAST, pa.bool_()))
        return pa.schema(fields)

    @property
    def chunk_schema(self) -> pa.Schema:
        """A chunk has the `order` columns of its first row."""
        return pa.schema([(SAME_BUCKET, pa.int32()), *self.order, (_CHUNK, pa.binary())])

    def chunks(self, batches: _Batches) -> Iterator[pa.RecordBatch]:
        held = []
        size = 0
        for batch in self._with_keys(batches):
            held.append(batch)
            size += batch.nbytes
            if size >= _RUN_BYTES:
                yield from self._chunks_of_run(pa.concat_batches(held))
                held = []
                size = 0
        if held:
            yield from self._chunks_of_run(pa.concat_batches(held))

    def merged(self, chunks: _Batches) -> Iterator[pa.RecordBatch]:
        """Returns the light rows of one bucket's chunks."""
        for rows in self._in_order(chunks):
            light = [name for name in rows.schema.names if name not in self.order.names]
            yield from _slices(rows.select(light), _BATCH_BYTES)

    @property
    def _buckets(self) -> Buckets:
        assert self.destination.buckets is not None
        return self.destination.buckets

    @cached_property
    def _fillers(self) -> list[Output | None]:
        by_name = {output.field.name: output for output in self.outputs}
        return [by_name.get(self.destination.filler_of(name) or "") for name in self._buckets.names]

    @cached_property
    def _key_names(self) -> list[str]:
        return [f"sorted_by_{at}" for at in range(len(self._fillers))]

    @cached_property
    def _carried_keys(self) -> dict[str, str | None]:
        pairs = zip(self._key_names, self._fillers, strict=True)
        return {name: filler.carried for name, filler in pairs if filler}

    @cached_property
    def _number_for_each_bucket(self) -> list[int]:
        return list(map(int, number_for_each_bucket(self._buckets.count)))

    def _with_keys(self, batches: _Batches) -> Iterator[pa.RecordBatch]:
        """Adds SAME_BUCKET, with the bucket's own number, and the `order` columns that the rows lack."""
        buckets = self._buckets
        assembler = Assembler(filter(None, self._fillers))
        for batch in batches:
            done = 0
            for rows in assembler.assemble([batch] if batch.num_rows else []):
                light = batch.slice(done, rows.count)
                done += rows.count
                keys = buckets.keys_in(self.destination.as_stored(rows, buckets.names))
                for name, key, filler in zip(self._key_names, keys, self._fillers, strict=True):
                    is_carried = filler and filler.carried and light[filler.carried].type == key.type
                    if not is_carried:
                        light = light.append_column(name, _sortable(key, filler))
                if self.last_if_null:
                    light = light.append_column(_IS_LAST, light[self.last_if_null].is_null())
                yield light.append_column(SAME_BUCKET, pa.array(buckets_of(keys, buckets.count)))

    def _order_of(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        carried = self._carried_keys
        columns = [rows[name if name in rows.schema.names else carried[name]] for name in self.order.names]
        return pa.record_batch(columns, schema=self.order)

    def _chunks_of_run(self, run: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        buckets = run[SAME_BUCKET].to_numpy()
        rows = run.drop_columns([SAME_BUCKET])
        # NumPy has a radix sort for numbers this small.
        by_bucket = np.argsort(buckets.astype(np.uint16), kind="stable")
        bounds = np.cumsum([0, *np.bincount(buckets, minlength=self._buckets.count)])
        for number, (start, stop) in zip(self._number_for_each_bucket, pairwise(bounds), strict=True):
            if start < stop:
                yield self._chunks_of(self._sorted(rows.take(by_bucket[start:stop])), number)

    def _sorted(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        return rows.take(_sorting(self._order_of(rows)))

    def _chunks_of(self, rows: pa.RecordBatch, same_bucket: int) -> pa.RecordBatch:
        parts = _slices(rows, _CHUNK_BYTES)
        starts = np.cumsum([0, *map(len, parts[:-1])])
        first_keys = self._order_of(rows).take(starts)
        chunks = pa.concat_arrays(list(map(_serialised, parts)))
        columns = [pa.repeat(pa.scalar(same_bucket, pa.int32()), len(parts)), *first_keys.columns, chunks]
        return pa.record_batch(columns, schema=self.chunk_schema)

    def _in_order(self, chunks: _Batches) -> Iterator[pa.RecordBatch]:
        held = []
        size = 0
        limit = _RUN_BYTES
        for chunk in (each for batch in chunks for each in batch[_CHUNK]):
            # A view of the batch would keep all of it in memory.
            rows = pa.ipc.open_stream(chunk.as_py()).read_next_batch()
            held.append(rows)
            size += rows.nbytes
            if size < limit:
                continue
            finished, rest = self._split(pa.concat_batches(held), rows.num_rows)
            yield finished
            held = [rest]
            size = rest.nbytes
            limit = max(_RUN_BYTES, 2 * size)
        if held:
            yield self._sorted(pa.concat_batches(held))

    def _split(self, rows: pa.RecordBatch, in_last_chunk: int) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        """Sorts rows, and cuts them where the last chunk starts. No later chunk has a row that belongs before that."""
        sorting = _sorting(self._order_of(rows))
        (cut,) = np.flatnonzero(sorting == rows.num_rows - in_last_chunk)
        return rows.take(sorting[:cut]), rows.take(sorting[cut:])


def _sorting(keys: pa.RecordBatch) -> NDArray[np.uint64]:
    """Returns the rows' positions in the order of their keys. Equal keys keep their order."""
    columns = {}
    for name in keys.schema.names:
        if keys[name].null_count:  # Arrow's releases differ in how they are asked for nulls first
            columns[f"has {name}"] = keys[name].is_valid()
        columns[name] = keys[name]
    ascending = [(name, "ascending") for name in columns]
    return np.asarray(pc.sort_indices(pa.record_batch(columns), ascending))


def _sortable(key: pa.Array, filler: Output | None) -> pa.Array:
    """A key that is fetched may be heavy, so only its start counts. Its file may then be labelled as unsorted."""
    if filler and filler.lookups and (is_text(key.type) or is_bytes(key.type)):
        return pc.binary_slice(key.cast(pa.binary()), 0, HEAVY_BYTES)
    return key


def _slices(rows: pa.RecordBatch, size: int) -> list[pa.RecordBatch]:
    """Cuts rows into parts that have this size on average."""
    step = max(1, rows.num_rows * size // max(rows.nbytes, 1))
    return [rows.slice(start, step) for start in range(0, rows.num_rows, step)]


def _serialised(rows: pa.RecordBatch) -> pa.Array:
    """Returns an array with one value: the rows in Arrow's own format."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    content = sink.getvalue()
    return back_to_back(content, np.array([0, content.size])).cast(pa.binary())
