"""Lance scans as DataFrames."""

import math

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from lance_late_fetch.catalyst.bind import Need
from lance_late_fetch.errors import JobError
from lance_late_fetch.location import secrets_in
from lance_late_fetch.spark.sizing import cores, largest_row, task_count
from lance_late_fetch.spark.workers import ScanTask
from lance_late_fetch.storage.arrow_types import spark_type
from lance_late_fetch.storage.scan import Form, Scan, ScanColumn

_ROW_OVERHEAD_BYTES = 16
_DERIVED_BYTES = 32
_PIECES_PER_TASK = 2
_SMALLEST_PIECE_BYTES = 32 << 20


def build_scan(spark: SparkSession, need: Need) -> tuple[DataFrame, int]:
    """Returns the scan, and how many bytes it hands to Spark at most."""
    for wanted in need.columns:
        _require_readable(wanted)
    source = need.source
    rows = source.rows if need.limit is None else min(source.rows, need.limit)
    row_bytes = _ROW_OVERHEAD_BYTES + sum(
        {c.column.name: c.column.width for c in need.columns if c.column}.values()
    )
    tasks = task_count(rows * row_bytes, cores(spark))
    piece_rows = max(source.rows / tasks / _PIECES_PER_TASK, _SMALLEST_PIECE_BYTES / row_bytes, 1)
    scan = Scan(
        source.table,
        need.columns or (ScanColumn(Form.ADDRESS),),
        " AND ".join(need.filters) or None,
        need.limit,
        tasks,
        math.ceil(piece_rows),
        largest_row(spark),
    )
    task = ScanTask(scan, tuple(secrets_in(source.table.location.options)))
    schema = from_arrow_schema(scan.schema, prefer_timestamp_ntz=True)
    handed = sum(
        c.column.width if c.column and c.form is Form.VALUE else _DERIVED_BYTES for c in scan.columns
    )
    # An object is not a plain function, which Spark wants to inspect.
    frame = spark.range(0, tasks, 1, tasks).mapInArrow(lambda numbers: task(numbers), schema)
    return frame, int(rows * (handed + _ROW_OVERHEAD_BYTES))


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
