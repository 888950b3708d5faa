"""Lance scans as DataFrames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from pyspark.sql import Column as SparkColumn
from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.pandas.types import from_arrow_schema, from_arrow_type

from lance_late_fetch.arrow.types import is_exact_in_spark, is_nanosecond, spark_type
from lance_late_fetch.catalyst import leaves
from lance_late_fetch.catalyst.bind import BuiltScan, Need
from lance_late_fetch.catalyst.file_functions import naming_files
from lance_late_fetch.catalyst.partitioning import Partitioning
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.addresses import ADDRESS
from lance_late_fetch.reading.bucket_layout import TooMixed, bucket_layout
from lance_late_fetch.reading.scan import Form, Scan, ScanColumn
from lance_late_fetch.reading.source import Column, Source
from lance_late_fetch.spark.tasks.shipping import shipped
from lance_late_fetch.spark.tasks.sizing import cores, largest_row, task_count
from lance_late_fetch.spark.tasks.task_counters import ScanCounters
from lance_late_fetch.spark.tasks.workers import ScanTask, spread
from lance_late_fetch.table.store import Store

_ROW_OVERHEAD_BYTES = 16
_DERIVED_BYTES = 32
_PIECES_PER_TASK = 2
_SMALLEST_PIECE_BYTES = 32 << 20


@dataclass(frozen=True)
class PlannedScan:
    need: Need
    built: BuiltScan
    #: How many rows it hands to Spark at most.
    rows: int
    #: Why it cannot be read in the buckets that its table has.
    too_mixed: str | None


def build_scan(
    spark: SparkSession,
    need: Need,
    counters: ScanCounters | None = None,
    trust_indexes: Sequence[str] = (),
    hashes_in: Store | None = None,
    in_buckets: bool = False,
) -> PlannedScan:
    """With `in_buckets`, each task reads one bucket, if the table has them and the scan reads their key."""
    for wanted in need.columns:
        _require_readable(wanted)
    source = need.source
    kept = source.rows_by_fragment(need.filters, partial(spread, spark, source.table.store.secrets))
    scanned = source.rows if kept is None else sum(kept.values())
    if need.limit is None:
        rows = scanned
    else:
        rows = min(scanned, need.limit)
    row_bytes = _ROW_OVERHEAD_BYTES + sum(
        {c.column.name: c.column.width for c in need.columns if c.column}.values()
    )
    tasks = task_count(rows * row_bytes, cores(spark), rows=rows)
    piece_rows = max(
        scanned / tasks / _PIECES_PER_TASK, min(_SMALLEST_PIECE_BYTES / row_bytes, scanned / tasks), 1
    )
    key = _bucket_key(need) if in_buckets else None
    layout = None
    too_mixed = None
    partitioning = None
    if key and source.buckets:
        fragments = [each.metadata for each in source.fragments if kept is None or each.fragment_id in kept]
        try:
            layout = bucket_layout(source.table.open(), source.buckets, fragments)
            partitioning = Partitioning(key, source.buckets.count, layout.is_sorted)
            tasks = source.buckets.count
        except TooMixed as reason:
            too_mixed = str(reason)
    scan = Scan(
        source.table,
        need.columns or (ScanColumn(Form.ADDRESS),),
        " AND ".join(need.filters) or None,
        need.limit,
        tasks,
        math.ceil(piece_rows),
        largest_row(spark),
        tuple(source.untrusted_indexes(trust_indexes)) if need.filters and trust_indexes else None,
        None if kept is None else tuple(kept),
        hashes_in,
        layout,
    )
    recorders = None
    if counters:
        recorders = counters.recorders(source.name, need.filters, need.limit, tasks)
    secrets = [*source.table.secrets, *(hashes_in.secrets if hashes_in else ())]
    task = shipped(ScanTask(scan, recorders), secrets)
    schema = from_arrow_schema(scan.schema, prefer_timestamp_ntz=True)
    handed = sum(
        c.column.width if c.column and c.form is Form.VALUE else _DERIVED_BYTES for c in scan.columns
    )
    frame = spark.range(0, tasks, 1, tasks).mapInArrow(task, schema)
    built = BuiltScan(frame, int(rows * (handed + _ROW_OVERHEAD_BYTES)), partitioning)
    return PlannedScan(need, built, scanned, too_mixed)


def _bucket_key(need: Need) -> list[int] | None:
    """Returns where the key of the source's buckets is among the scan's columns."""
    buckets = need.source.buckets
    positions = {
        each.column.name: at
        for at, each in enumerate(need.columns)
        if each.column and each.form is Form.VALUE
    }
    if buckets is None or need.limit is not None or not positions.keys() >= set(buckets.names):
        return None
    return [positions[name] for name in buckets.names]


def _require_readable(wanted: ScanColumn) -> None:
    column = wanted.column
    if column is None:
        return
    column.require_readable()
    if wanted.form is Form.VALUE and spark_type(column.field.type) is None:
        raise JobError(
            f"The query computes on {column.label}, but Spark has no type for {column.field.type}. "
            "Such a column can be passed through, and tested for null."
        )


def runnable_stand_in(
    spark: SparkSession, source: Source, with_address: bool = False, refusal: str | None = None
) -> tuple[int, DataFrame]:
    """Returns a stand-in on which actions work too. They read every column, because nothing plans for them.

    With a `refusal`, an action fails with that message instead.
    """
    read: list[ScanColumn] = []

    def scanned(form: Form, column: Column | None) -> SparkColumn:
        read.append(ScanColumn(form, column))
        return functions.col(f"c{len(read) - 1}")

    def shown(column: Column) -> SparkColumn:
        inexact = functions.raise_error(f"Spark cannot hold {column.label} ({column.field.type}) exactly")
        for fault in source.table.faults:
            if fault.path[0] == column.name:
                kind = from_arrow_type(ScanColumn(Form.VALUE, column).type, prefer_timestamp_ntz=True)
                return functions.raise_error(fault.message).cast(kind)
        if is_nanosecond(column.field.type):
            return functions.when(scanned(Form.NANOS, column) > 0, inexact).otherwise(
                scanned(Form.MICROS, column)
            )
        if "`" in column.name or not is_exact_in_spark(column.field):
            return inexact.cast(
                from_arrow_type(ScanColumn(Form.VALUE, column).type, prefer_timestamp_ntz=True)
            )
        return scanned(Form.VALUE, column)

    columns = [shown(column).alias(name) for name, column in source.columns.items()]
    columns += [scanned(Form.ADDRESS, None).alias(ADDRESS)] if with_address else []
    if source.table.is_loaded:
        read += [ScanColumn(Form.FILE_NAME), ScanColumn(Form.FILE_LENGTH)]
    scan, size, _ = build_scan(spark, Need(source, tuple(read), (), None, ())).built
    if source.table.is_loaded:
        scan = naming_files(scan, *scan.columns[-2:])
    if refusal:
        scan = spark.range(1).mapInArrow(shipped(partial(_refuse, refusal), ()), scan.schema)
    return leaves.marked(leaves.opaque(scan, size).select(*columns))


def _refuse(message: str, _: object) -> NoReturn:
    raise JobError(message)
