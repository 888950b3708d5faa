"""Brings the light rows of each bucket to one task, sorted by the key."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession, functions
from pyspark.sql.pandas.types import from_arrow_schema, from_arrow_type
from pyspark.sql.types import StructType

from lance_late_fetch.arrow.spark_hash import buckets_of, number_for_each_bucket
from lance_late_fetch.arrow.types import is_bytes, is_text, spark_type
from lance_late_fetch.catalyst import leaves
from lance_late_fetch.reading.assemble import Assembler, Output
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.reading.survey import HEAVY_BYTES
from lance_late_fetch.spark.planning.plan import Plan, plan_frame
from lance_late_fetch.spark.tasks.shipping import shipped
from lance_late_fetch.writing.destination import Destination

#: A number that Spark hashes into the same bucket as the row's key.
_SAME_BUCKET = "same_bucket"


def in_buckets(
    light: DataFrame,
    outputs: Sequence[Output],
    destination: Destination,
    secrets: Sequence[str],
    first: Sequence[Column] = (),
) -> DataFrame:
    """Within a bucket, the rows are sorted by `first`, and then by the key."""
    buckets = destination.buckets
    assert buckets is not None
    by_name = {output.field.name: output for output in outputs}
    fillers = [by_name.get(destination.filler_of(name) or "") for name in buckets.names]
    carried = [filler.carried for filler in fillers if filler and filler.carried]
    if len(carried) == len(fillers):
        rows = light
        hashed = order = list(map(_as_stored, carried, buckets.key))
    else:
        task = _WithBuckets(tuple(filter(None, fillers)), destination)
        added = from_arrow_schema(task.added, prefer_timestamp_ntz=True)
        rows = light.mapInArrow(shipped(task, secrets), StructType([*light.schema, *added]))
        hashed = [functions.col(_SAME_BUCKET)]
        order = list(map(functions.col, task.added.names[1:]))
    return (
        rows.repartition(buckets.count, *hashed).sortWithinPartitions(*first, *order).select(*light.columns)
    )


def plan_a_copy(spark: SparkSession, staged: Table) -> Plan:
    source = Source("the result", staged)
    rdd_id, frame = leaves.stand_in(spark, source)
    return plan_frame(frame, {rdd_id: source})


def _as_stored(carried: str, key: pa.Field) -> Column:
    """The hash depends on the type. A value that does not fit is refused when it is written, with a better message."""
    kind = from_arrow_type(spark_type(key.type), prefer_timestamp_ntz=True)
    return functions.expr(f"try_cast({carried} AS {kind.simpleString()})")


@dataclass(frozen=True)
class _WithBuckets:
    """A task for rows of whose key Spark has only an address. The key may be heavy, so it adds only its start."""

    outputs: tuple[Output, ...]
    destination: Destination

    @property
    def added(self) -> pa.Schema:
        assert self.destination.buckets is not None
        empty = [pa.array([], spark_type(field.type)) for field in self.destination.buckets.key]
        starts = [(f"key_start_{at}", _start_of(key).type) for at, key in enumerate(empty)]
        return pa.schema([(_SAME_BUCKET, pa.int32()), *starts])

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        buckets = self.destination.buckets
        assert buckets is not None
        assembler = Assembler(self.outputs)
        numbers = number_for_each_bucket(buckets.count)
        names = self.added.names
        for batch in batches:
            done = 0
            for rows in assembler.assemble([batch]):
                keys = buckets.keys_in(self.destination.as_stored(rows, buckets.names))
                added = [numbers[buckets_of(keys, buckets.count)], *map(_start_of, keys)]
                light = batch.slice(done, rows.count)
                yield pa.record_batch([*light.columns, *added], [*light.schema.names, *names])
                done += rows.count


def _start_of(key: pa.Array) -> pa.Array:
    """Keys that differ only after it may be written out of order. Their file is then labelled as unsorted."""
    if is_text(key.type) or is_bytes(key.type):
        return pc.binary_slice(key.cast(pa.binary()), 0, HEAVY_BYTES)
    return key
