"""Parquet sources, which Spark reads itself."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import date, datetime
from decimal import Decimal
from urllib.parse import unquote

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.types import ArrayType, MapType, StringType, StructField, StructType

from lance_late_fetch.catalyst import files
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.folder_values import NULL_FOLDER
from lance_late_fetch.reading.listings import Listing, require_same
from lance_late_fetch.spark.sources.parquet_data import data_among, split_pattern
from lance_late_fetch.spec.files import Parquet
from lance_late_fetch.spec.query import quoted
from lance_late_fetch.spec.values import counted

_BATCH_ROWS = "spark.sql.parquet.columnarReaderBatchSize"
_SPARKS_BATCH_ROWS = 4096
_BATCH_BYTES = 8 << 20
_SAMPLED_FILES = 3
_UNREADABLE_TYPE = re.compile(
    r"\[(PARQUET_TYPE_|CANNOT_MERGE_)\w+\]|(Illegal|Unsupported) Parquet type|Parquet type not (yet )?supported"
)
#: How the types that Spark infers from folder names read a value. `str` prints each as Spark does.
_PARSERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("integer", "long"), int),
    **dict.fromkeys(("timestamp", "timestamp_ntz"), datetime.fromisoformat),
    "double": float,
    "decimal": Decimal,
    "date": date.fromisoformat,
}


def list_parquet(spark: SparkSession, source: Parquet) -> Listing:
    """Lists the files that Spark would read, without those that a commit log leaves out."""
    try:
        read = _input_files(spark, source, recursive=False)
        every = _input_files(spark, source, recursive=True)
    except AnalysisException as error:
        raise _unreadable(source, str(error)) from None
    every = data_among(spark, source, every | read)
    read &= every
    left_out = every - read
    unpartitioned = {uri for uri in read if not _folder_values(source, [uri], with_nulls=True)}
    if unpartitioned != read and not _is_pattern(source):
        left_out |= unpartitioned
    if left_out:
        raise _unreadable(
            source,
            f"Spark would leave out {counted(len(left_out), 'file')}, such as {min(left_out)}. Put all files in "
            "one folder, or all in folders such as ds=2026-01-03/.",
        )
    listing = files.describe(spark, sorted(read))
    if not listing:
        raise _unreadable(source, "there is no file.")
    return listing


def _input_files(spark: SparkSession, source: Parquet, *, recursive: bool) -> set[str]:
    # With a schema, Spark lists the files without opening any.
    reader = spark.read.schema("`_` int").option("recursiveFileLookup", recursive)
    return set(reader.parquet(source.uri).inputFiles())


def read_parquet(spark: SparkSession, source: Parquet, listing: Listing) -> DataFrame:
    """Reads the listed files and no others."""
    require_same(source.uri, listing, files.describe(spark, list(listing)))
    try:
        return _read(spark, source, list(listing))
    except AnalysisException as error:
        raise _unreadable(source, str(error)) from None


def _is_pattern(source: Parquet) -> bool:
    _, pattern = split_pattern(source)
    return bool(pattern)


def _unreadable(source: Parquet, why: str) -> JobError:
    return JobError(f"Cannot read Parquet at {source.uri}: {why.splitlines()[0]}")


def _read(spark: SparkSession, source: Parquet, uris: list[str]) -> DataFrame:
    paths = list(map(files.plain_path, uris))
    is_one_file = all(path.endswith(source.uri.rpartition("://")[2]) for path in paths)
    unreadable: dict[str, str] = {}
    try:
        frame = spark.read.option("mergeSchema", "true").parquet(*paths)
    except (PySparkException, Py4JJavaError) as error:
        if not _UNREADABLE_TYPE.search(str(error)):
            _require_no_stray_file(source, uris, str(error))
            raise
        schema, unreadable = files.readable_schema(spark, uris)
        frame = spark.read.schema(schema).parquet(*paths)
    if not (_is_pattern(source) or is_one_file) and _folder_values(source, uris, with_nulls=True):
        frame = _with_folder_columns(frame, source, uris)
    if not unreadable:
        return frame
    refusals = [
        functions.raise_error(
            f"Spark cannot read column {name} of {source.uri}, which is {kind}. "
            "Leave it out of the query, or write the files anew."
        )
        .cast("string")
        .alias(name)
        for name, kind in unreadable.items()
    ]
    return frame.select(*(functions.col(quoted(name)) for name in frame.columns), *refusals)


def _require_no_stray_file(source: Parquet, uris: list[str], failure: str) -> None:
    """Names the way out if Spark has failed on a file such as README.md."""
    strays = [uri for uri in uris if not uri.endswith(".parquet")]
    if not strays or len(strays) == len(uris) or not any(uri.rpartition("/")[2] in failure for uri in strays):
        return
    way_out = f"the pattern {source.uri}/*.parquet"
    if _folder_values(source, uris, with_nulls=True):
        way_out = f'Files("{source.uri}/**/*.parquet", "parquet")'
    raise _unreadable(
        source, f"it has other files too, such as {strays[0]}. If they are no data, give {way_out}"
    )


def _with_folder_columns(own: DataFrame, source: Parquet, uris: list[str]) -> DataFrame:
    """Reads the files of `own` again, with the columns that are in their folders' names."""
    paths = list(map(files.plain_path, uris))

    def read(fields: Iterable[StructField]) -> DataFrame:
        # Spark adds the columns of the folders below the base path. The schema may set their types.
        reader = own.sparkSession.read.option("basePath", source.uri)
        return reader.schema(StructType(list(fields))).parquet(*paths)

    in_folders = {name.lower() for name in _folder_values(source, uris, with_nulls=True)}
    for field in own.schema:
        if field.name.lower() in in_folders:
            from_folders = read([StructField(field.name, StringType())])
            _require_folders_agree(source, field, own, from_folders)
    frame = read(own.schema)
    values = _folder_values(source, uris)
    texts = {
        field.name
        for field in frame.schema
        if field.name not in own.columns and not _prints_back(field, values.get(field.name, ()))
    }
    if not texts:
        return frame
    return read(StructField(f.name, StringType()) if f.name in texts else f for f in frame.schema)


def _require_folders_agree(
    source: Parquet, field: StructField, own: DataFrame, from_folders: DataFrame
) -> None:
    """Refuses a file whose own column differs from its folder's. Spark would give the folder's value."""
    file = functions.input_file_name().alias("file")
    column = functions.col(quoted(field.name))
    stored = own.select(file, column.alias("own")).distinct()
    named = from_folders.select(file, column.alias("text")).distinct()
    differs = f"NOT (own <=> try_cast(text AS {field.dataType.simpleString()}))"
    for row in stored.join(named, "file").where(differs).select("file").distinct().collect():
        (schema,) = files.distinct_schemas(own.sparkSession, [row["file"]])
        if field.name.lower() in map(str.lower, schema.readable.names):
            raise _unreadable(
                source,
                f"column {field.name!r} of {row['file']} differs from the value in its folder's name, which Spark "
                'would give in its place. Read the folder as Files(uri, "parquet"), which keeps the file\'s values.',
            )


def _folder_values(source: Parquet, uris: Iterable[str], *, with_nulls: bool = False) -> dict[str, set[str]]:
    """Returns the values in folder names such as `shard=007`, by column."""
    values = defaultdict(set)
    base = source.uri.rpartition("://")[2]
    for folder in {folder for uri in uris for folder in unquote(uri).split(base, 1)[-1].split("/")[:-1]}:
        name, equals, value = folder.partition("=")
        if equals and (with_nulls or value != NULL_FOLDER):
            values[unquote(name)].add(unquote(value))
    return values


def _prints_back(field: StructField, texts: Iterable[str]) -> bool:
    """Whether the type that Spark has inferred for a column keeps each of its values as it is written."""
    parse = _PARSERS.get(field.dataType.typeName(), str)
    try:
        return all(str(parse(text)) == text for text in texts)
    except (ValueError, ArithmeticError):
        return False


def size_batches(spark: SparkSession, listings: list[Listing]) -> None:
    """Sets the reader's batch size from the rows' width. Spark's 4,096 rows exhaust the heap if they are wide."""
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
    off = [
        s for s in ("spark.sql.parquet.enableVectorizedReader", "spark.sql.codegen.wholeStage") if is_off(s)
    ]
    if off:
        reason = f"{off[0]} is false"
    elif nested and is_off(nested_setting):
        reason = f"column {nested[0]!r} is nested, and {nested_setting} is false"
    else:
        reason = (
            f"it has more fields than spark.sql.codegen.maxFields ({spark.conf.get('spark.sql.codegen.maxFields')}), "
            "or a type that the reader lacks"
        )
    return f"The Parquet scan of {', '.join(schema.names[:5])} is not vectorised, because {reason}."
