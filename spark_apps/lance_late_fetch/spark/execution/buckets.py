"""Brings the light rows of each bucket to one task, sorted by the key."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, functions
from pyspark.sql.pandas.types import from_arrow_schema, from_arrow_type
from pyspark.sql.types import StructType

from lance_late_fetch.arrow.types import spark_type
from lance_late_fetch.catalyst import leaves
from lance_late_fetch.reading.assemble import Assembler, Output
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.spark.planning.plan import Plan, plan_frame
from lance_late_fetch.spark.tasks.shipping import shipped
from lance_late_fetch.writing.destination import Destination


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
        keys = list(map(_as_stored, carried, buckets.key))
    else:
        task = _WithKeys(tuple(filter(None, fillers)), destination)
        added = from_arrow_schema(task.added, prefer_timestamp_ntz=True)
        rows = light.mapInArrow(shipped(task, secrets), StructType([*light.schema, *added]))
        keys = list(map(functions.col, task.added.names))
    return rows.repartition(buckets.count, *keys).sortWithinPartitions(*first, *keys).select(*light.columns)


def plan_a_copy(spark: SparkSession, staged: Table) -> Plan:
    source = Source("the result", staged)
    rdd_id, frame = leaves.stand_in(spark, source)
    return plan_frame(frame, {rdd_id: source})


def _as_stored(carried: str, key: pa.Field) -> Column:
    """The hash depends on the type. A value that does not fit is refused when it is written, with a better message."""
    kind = from_arrow_type(spark_type(key.type), prefer_timestamp_ntz=True)
    return functions.expr(f"try_cast({carried} AS {kind.simpleString()})")


@dataclass(frozen=True)
class _WithKeys:
    """A task. It adds the key to rows of which Spark has only an address."""

    outputs: tuple[Output, ...]
    destination: Destination

    @property
    def added(self) -> pa.Schema:
        assert self.destination.buckets is not None
        key = self.destination.buckets.key
        return pa.schema((f"bucket_key_{at}", spark_type(field.type)) for at, field in enumerate(key))

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        buckets = self.destination.buckets
        assert buckets is not None
        assembler = Assembler(self.outputs)
        for batch in batches:
            start = 0
            for rows in assembler.assemble([batch]):
                keys = buckets.keys_in(self.destination.as_stored(rows, buckets.names))
                light = batch.slice(start, rows.count)
                yield pa.record_batch([*light.columns, *keys], [*light.schema.names, *self.added.names])
                start += rows.count
