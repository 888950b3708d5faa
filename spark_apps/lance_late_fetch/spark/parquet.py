"""Parquet side inputs, which Spark reads itself."""

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import ArrayType, MapType, StructType

from lance_late_fetch.catalyst import files
from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.query import Parquet

#: File → its size and time of change.
Listing = dict[str, list[int]]

_BATCH_ROWS = "spark.sql.parquet.columnarReaderBatchSize"
_SPARKS_BATCH_ROWS = 4096
_BATCH_BYTES = 8 << 20
_SAMPLED_FILES = 3


def read_parquet(spark: SparkSession, source: Parquet, recorded: Listing | None) -> tuple[DataFrame, Listing]:
    """Reads the files that an earlier try recorded, or else those that are there now."""
    if recorded is None:
        try:
            frame = spark.read.parquet(source.uri)
        except AnalysisException as error:
            raise JobError(f"Cannot read Parquet at {source.uri}: {str(error).splitlines()[0]}") from None
        return frame, files.describe(spark, sorted(frame.inputFiles()))
    now = files.describe(spark, list(recorded))
    if changed := [uri for uri in recorded if now.get(uri) != recorded[uri]]:
        raise JobError(
            f"{len(changed)} files of {source.uri}, such as {changed[0]}, have changed or gone since this run's "
            "first try, so a retry would read other data. Clear the task to read them as they are now."
        )
    is_folder = not any(mark in source.uri for mark in "*?[{") and not all(
        files.plain_path(uri).endswith(source.uri.rpartition("://")[2]) for uri in recorded
    )
    reader = spark.read.option("basePath", source.uri) if is_folder else spark.read  # keeps partition columns
    return reader.parquet(*map(files.plain_path, recorded)), recorded


def size_batches(spark: SparkSession, listings: list[Listing]) -> None:
    """Spark's 4,096 rows a batch exhaust the heap when rows are wide."""
    sampled = [
        uri for listing in listings for uri in sorted(listing, key=listing.__getitem__)[-_SAMPLED_FILES:]
    ]
    if sampled and not files.is_set(spark, _BATCH_ROWS):
        widest = max(1, *(files.row_bytes(spark, uri) for uri in sampled))
        spark.conf.set(_BATCH_ROWS, max(1, min(_SPARKS_BATCH_ROWS, int(_BATCH_BYTES / widest))))


def why_not_vectorised(spark: SparkSession, schema: StructType) -> str:
    def is_off(setting: str) -> bool:
        return str(spark.conf.get(setting)).lower() == "false"

    nested = [field.name for field in schema if isinstance(field.dataType, ArrayType | MapType | StructType)]
    nested_setting = "spark.sql.parquet.enableNestedColumnVectorizedReader"
    if off := [
        s for s in ("spark.sql.parquet.enableVectorizedReader", "spark.sql.codegen.wholeStage") if is_off(s)
    ]:
        reason = f"{off[0]} is false"
    elif nested and is_off(nested_setting):
        reason = f"column {nested[0]!r} is nested, and {nested_setting} is false"
    else:
        reason = (
            f"it has more fields than spark.sql.codegen.maxFields ({spark.conf.get('spark.sql.codegen.maxFields')}), "
            "or a type that the reader lacks"
        )
    return f"The Parquet scan of {', '.join(schema.names[:5])} is not vectorised, because {reason}."
