"""Late fetch for people's own PySpark apps and notebooks. `lance_late_fetch` exports these verbs."""

import getpass
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark import SparkContext
from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.pandas.types import from_arrow_schema

from lance_late_fetch.archive import write_archive
from lance_late_fetch.arrow.types import spark_type
from lance_late_fetch.catalyst import statement
from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.reading.assemble import Lookup, Output
from lance_late_fetch.reading.fetch import ADDRESS
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.spark.failures import diagnosed
from lance_late_fetch.spark.inputs import Inputs
from lance_late_fetch.spark.plan import Plan, plan_frame
from lance_late_fetch.spark.replace import replace_rows
from lance_late_fetch.spark.scans import runnable_stand_in
from lance_late_fetch.spark.shuffle import in_ranges
from lance_late_fetch.spark.sizing import cores
from lance_late_fetch.spark.staging import Work
from lance_late_fetch.spark.workers import FetchTask
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Attempt, Target, digest, partition_to_replace
from lance_late_fetch.spec.pin import parse_version
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.table import Location, clean_uri, secrets_in
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.user_code import checked_name

_TASKS_PER_CORE = 2


@dataclass
class _Tables:
    """What `read` has opened in one Spark context."""

    stand_ins: dict[int, Source] = field(default_factory=dict)
    folder: tempfile.TemporaryDirectory[str] = field(default_factory=tempfile.TemporaryDirectory)


_OPENED: WeakKeyDictionary[SparkContext, _Tables] = WeakKeyDictionary()


def read(
    spark: SparkSession,
    uri: str | Path,
    *,
    version: int | str | None = None,
    storage_options: Mapping[str, str] | None = None,
    with_address: bool = False,
) -> DataFrame:
    """One version of a table, by default the latest. `with_address` adds `_rowaddr` and `_fragid`."""
    location, stand_ins = Location(clean_uri(uri), dict(storage_options or {})), _tables(spark).stand_ins
    pin = pin_version(location, version=None if version is None else parse_version(version))
    name = Path(pin.uri).stem
    while any(source.name == name for source in stand_ins.values()):
        name = f"{name}_{len(stand_ins) + 1}"
    source = Source(name, Table(pin, location))
    rdd_id, frame = runnable_stand_in(spark, source, with_address)
    stand_ins[rdd_id] = source
    return frame.withColumn("_fragid", functions.shiftright(ADDRESS, 32)) if with_address else frame


def fetch(frame: DataFrame, *, table: DataFrame | None = None, columns: Sequence[str] = ()) -> DataFrame:
    """The same rows, planned so that heavy columns are fetched last, and then handed to Spark.

    With `table`, which came from `read`, `frame` is any DataFrame with that version's `_rowaddr`, and gains
    `columns` (by default, those that it lacks).
    """
    spark = frame.sparkSession
    with diagnosed():
        sources = _sources_of(frame)
        plan = plan_frame(frame, sources)
    outputs, keys = list(plan.outputs), list(plan.fetched_widths)
    if table is not None:
        added = _lookups(plan, _sources_of(table), columns)
        sources |= _sources_of(table)
        outputs, keys = [*outputs, *added], [*(o.lookups[0].address for o in added[:1]), *keys]
    light = plan.light
    if keys and not plan.is_ordered:
        light = in_ranges(light, keys, _TASKS_PER_CORE * cores(spark))
    for output in outputs:
        if spark_type(output.field.type) is None:
            raise JobError(f"Spark has no type for column {output.field.name!r}. Drop it, or use `publish`.")
    schema = pa.schema([(output.field.name, spark_type(output.field.type)) for output in outputs])
    task = FetchTask(tuple(outputs), schema, _secrets(sources))
    return light.mapInArrow(
        lambda batches: task(batches), from_arrow_schema(schema, prefer_timestamp_ntz=True)
    )


def publish(
    frame: DataFrame,
    uri: str | Path,
    *,
    replace_partition: Mapping[str, object] | None = None,
    overwrite: bool = False,
    allow_empty: bool = False,
    merge_schema: bool = False,
    transform: str | None = None,
    checks: Checks | None = None,
    storage_options: Mapping[str, str] | None = None,
) -> Receipt:
    """Writes the rows with late fetch, in one commit. The options are those of the operator."""
    location, sources = Location(clean_uri(uri), dict(storage_options or {})), _sources_of(frame)
    checks = checks and checks.rendered()
    target = Target(
        location.uri, partition_to_replace(replace_partition, overwrite), allow_empty, merge_schema, checks
    )
    work = Work(
        Inputs(frame, sources, {source.name: source.table.pin.to_json() for source in sources.values()}, {}),
        location,
        Attempt(run={"user": getpass.getuser()}),
        digest(frame.semanticHash(), transform, target),
        (*_secrets(sources), *secrets_in(location.options)),
        transform=transform and checked_name(transform, "transform"),
        checks=checks,
    )
    with diagnosed():
        return replace_rows(work, target)


def _tables(spark: SparkSession) -> _Tables:
    context = spark.sparkContext
    if context not in _OPENED:
        _OPENED[context] = _Tables()
        if not str(context.master).startswith("local") and Path(__file__).exists():  # not itself an archive
            context.addPyFile(str(write_archive(Path(_OPENED[context].folder.name), {})))
    return _OPENED[context]


def _sources_of(frame: DataFrame) -> dict[int, Source]:
    known = _tables(frame.sparkSession).stand_ins
    return {rdd_id: known[rdd_id] for rdd_id in statement.rdd_ids(frame) if rdd_id in known}


def _secrets(sources: Mapping[int, Source]) -> tuple[str, ...]:
    return tuple(
        secret for source in sources.values() for secret in secrets_in(source.table.location.options)
    )


def _lookups(plan: Plan, sources: Mapping[int, Source], columns: Sequence[str]) -> list[Output]:
    present = {output.field.name: output for output in plan.outputs}
    address = present[ADDRESS].carried if ADDRESS in present else None
    if address is None or len(sources) != 1:
        raise JobError(
            f"To fetch by address, the DataFrame needs a {ADDRESS} column, and `table` one Lance table."
        )
    (source,) = sources.values()
    wanted = (
        [columns] if isinstance(columns, str) else columns or [n for n in source.columns if n not in present]
    )
    for name in wanted:
        if name not in source.columns or name in present:
            raise JobError(
                f"Cannot add column {name!r}. {choices(name, source.columns.keys() - present.keys())}"
            )
        source.columns[name].require_readable()
    return [
        Output(source.columns[name].field, None, (Lookup(source.table, name, address),)) for name in wanted
    ]
