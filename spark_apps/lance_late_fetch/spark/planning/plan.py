"""Plans a query: which columns are late, and what the result looks like."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import ArrayType, DataType, MapType, StructType, TimestampType

from lance_late_fetch.arrow.paths import require_whole_names
from lance_late_fetch.arrow.types import fits, fixed_width, plain_type, spark_type
from lance_late_fetch.catalyst import jvm, physical, statement
from lance_late_fetch.catalyst.bind import Need
from lance_late_fetch.catalyst.physical import Physical
from lance_late_fetch.catalyst.rewrite import ResultColumn, Rewritten
from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.reading.assemble import Lookup, Output
from lance_late_fetch.reading.file_faults import require_sound
from lance_late_fetch.reading.scan import Form, ScanColumn
from lance_late_fetch.reading.source import Column, Source
from lance_late_fetch.spark.planning.buckets import about_buckets, bound_with_useful_buckets, shuffled_by
from lance_late_fetch.spark.sources.parquet import why_not_vectorised
from lance_late_fetch.spark.sources.scans import build_scan
from lance_late_fetch.spark.tasks.task_counters import ScanCounters
from lance_late_fetch.spec.explanation import Explanation, ScanSummary
from lance_late_fetch.spec.reads import Selection
from lance_late_fetch.table.columns import find_name, require_distinct
from lance_late_fetch.table.own_columns import unmarked
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.file_versions import version_for_new_table
from lance_late_fetch.writing.splice import SETTING
from lance_late_fetch.writing.splice.plan import plan_splices


@dataclass(frozen=True)
class Plan:
    #: The query's rows, with addresses in place of the late columns.
    light: DataFrame
    outputs: tuple[Output, ...]
    #: For each address column of `light`, the bytes that a row fetches through it.
    fetched_widths: dict[str, float]
    #: (address column, source column) → that column's label.
    fetched_columns: dict[tuple[str, str], str]
    #: The fetched values are at least so many times larger in memory than on disk.
    compression: float
    is_ordered: bool
    has_shuffle: bool
    #: Whether Spark itself holds heavy values, because the query computes on them.
    holds_heavy_values: bool
    #: Whether it also holds values of unknown size, which no Lance source has shown to be light.
    holds_unsized_values: bool
    #: The rows that a cross join of all scans would give.
    most_rows: float
    #: The most that the scans give to Spark. It is infinite if there are other inputs.
    scanned_bytes: float
    explanation: Explanation
    #: What the scans have read, by source.
    scanned: ScanCounters
    #: The result's columns, with the schema metadata that it inherits from its sources.
    schema: pa.Schema
    #: The rows and columns that each scan reads, with its source's name.
    reads: list[tuple[str, Selection]]
    #: The keys by which sources without buckets are shuffled.
    shuffled_by: dict[str, list[str]]

    @property
    def may_splice(self) -> bool:
        return str(self.light.sparkSession.conf.get(SETTING, "true")).strip().lower() != "false"

    def label_of(self, output: Output) -> str:
        """Returns the source column of an output that is fetched, such as `crawl.html`."""
        first = output.lookups[0]
        return self.fetched_columns[first.address, first.column]

    def with_rows(
        self, light: DataFrame, outputs: tuple[Output, ...], widths: Mapping[str, float], *, is_ordered: bool
    ) -> "Plan":
        """Returns the plan for rows that were made from the query's, by a comparison or by a join with results."""
        lookups = [lookup for output in outputs for lookup in output.lookups]
        labels = {(each.address, each.column): each.column for each in lookups}
        return replace(
            self,
            light=light,
            outputs=outputs,
            fetched_widths={each.address: widths[each.address] for each in lookups},
            fetched_columns=labels | self.fetched_columns,
            compression=1,
            is_ordered=is_ordered,
            has_shuffle=True,
            holds_heavy_values=False,
            holds_unsized_values=False,
            most_rows=math.inf,
            scanned_bytes=math.inf,
        )

    def with_splices(
        self, stored: dict[str, pa.Field], file_version: str | None, unchanged: Collection[str]
    ) -> tuple["Plan", dict[str, Lookup]]:
        """Decides which late columns are spliced, and adds that to the explanation. See `plan_splices`."""
        late = [o for o in self.outputs if o.lookups and self.label_of(o) in self.explanation.late_columns]
        labels = {output.field.name: self.label_of(output) for output in late}
        if not self.may_splice:
            spliced = dict[str, Lookup]()
            reasons = dict.fromkeys(labels, f"{SETTING} is false")
        else:
            spliced, reasons = plan_splices(late, stored, file_version, unchanged)
        explanation = replace(
            self.explanation,
            spliced_columns=sorted({labels[name] for name in spliced}),
            not_spliced={labels[name]: reason for name, reason in reasons.items()},
        )
        return replace(self, explanation=explanation), spliced


class _Outputs(NamedTuple):
    """The fields of `Plan` that describe the result's columns."""

    outputs: tuple[Output, ...]
    fetched_widths: dict[str, float]
    fetched_columns: dict[tuple[str, str], str]


class _NoArrowType(Exception):
    """Only Spark has this type, as with VARIANT."""


@jvm.deep_recursion()
def plan_frame(
    frame: DataFrame,
    stand_ins: Mapping[int, Source],
    require_late: Sequence[str] = (),
    trust_indexes: Sequence[str] = (),
    rows_of: Source | None = None,
    hashes_in: Store | None = None,
) -> Plan:
    require_distinct(frame.columns)
    sources = {source.name: source for source in stand_ins.values()}
    _require_indexes(trust_indexes, sources)
    build = partial(build_scan, frame.sparkSession, trust_indexes=trust_indexes, hashes_in=hashes_in)
    bound = bound_with_useful_buckets(frame, stand_ins, build, rows_of)
    rewritten = bound.rewritten
    outputs, fetched_widths, fetched_columns = _outputs(frame, rewritten, sources)
    fields = [output.field for output in outputs]
    require_whole_names(fields, "The result", "Rename it in the query.")
    heavy = {key: column for column, key in _heavy_values(rewritten)}
    facts = physical.inspect(rewritten.light, list(heavy))
    explanation = _explain(rewritten, facts, _warnings(frame, rewritten, facts, trust_indexes))
    explanation = replace(explanation, buckets=about_buckets(bound.scans))
    if require_late:
        _require_late(require_late, sources, explanation, _doubts(frame, stand_ins, heavy, facts))
    return Plan(
        rewritten.light,
        outputs,
        fetched_widths,
        fetched_columns,
        _compression(rewritten, fetched_widths, sources),
        rewritten.is_ordered,
        facts.has_shuffle,
        holds_heavy_values=bool(heavy),
        holds_unsized_values=any(map(_is_unsized, rewritten.columns, fields)),
        most_rows=math.inf
        if facts.has_other_inputs
        else math.prod(float(max(scan.rows, 1)) for scan in bound.scans),
        scanned_bytes=math.inf if facts.has_other_inputs else sum(scan.built.size for scan in bound.scans),
        explanation=explanation,
        scanned=bound.counters,
        schema=pa.schema(fields, _inherited_metadata(rewritten, outputs, sources)),
        reads=[(need.source.name, _selection(need, outputs)) for need in rewritten.needs],
        shuffled_by=shuffled_by(bound.scans, facts.shuffle_keys),
    )


def explained(
    plan: Plan, target: pa.Schema | None, file_version: str | None, passing: Collection[str]
) -> Explanation:
    """Returns the explanation for a target, or for a new table. No transform gets the `passing` columns."""
    stored = {field.name: field for field in plan.schema}
    if target is not None:
        found = {name: find_name(name, target.names) for name in stored}
        stored |= {name: target.field(match) for name, match in found.items() if match}
    version = file_version or version_for_new_table(plan.schema)
    with_splices, _ = plan.with_splices(stored, version, passing)
    return with_splices.explanation


def _outputs(frame: DataFrame, rewritten: Rewritten, sources: Mapping[str, Source]) -> _Outputs:
    outputs = []
    widths: dict[str, float] = {}
    labels = {}
    for column, spark_field in zip(rewritten.columns, frame.schema, strict=True):
        lookups = []
        for origin, address in zip(column.origins, column.addresses, strict=False):
            origin.require_readable()
            require_sound(sources[origin.source].table.faults, (origin.name,))
            lookups.append(Lookup(sources[origin.source].table, origin.name, address))
            widths[address] = widths.get(address, 0.0) + origin.width
            labels[address, origin.name] = origin.label
        outputs.append(Output(_result_field(column, spark_field.dataType), column.carried, tuple(lookups)))
    return _Outputs(tuple(outputs), widths, labels)


def _compression(rewritten: Rewritten, widths: Mapping[str, float], sources: Mapping[str, Source]) -> float:
    """No columns take more on disk than their whole rows do."""
    stored = {}
    for column in rewritten.columns:
        for origin, address in zip(column.origins, column.addresses, strict=False):
            stored[address] = min(widths[address], sources[origin.source].stored_row_bytes)
    if not sum(stored.values()):
        return 1
    return sum(widths.values()) / sum(stored.values())


def _is_unsized(column: ResultColumn, field: pa.Field) -> bool:
    return not column.origins and fixed_width(field.type) is None


def _warnings(frame: DataFrame, rewritten: Rewritten, facts: Physical, trusted: Sequence[str]) -> list[str]:
    warnings = [
        f"{part} can give another result when the run is retried or cleared."
        for part in statement.unrepeatable_parts(frame)
    ]
    warnings += [why_not_vectorised(frame.sparkSession, schema) for schema in facts.row_by_row]
    unused = [text for need in rewritten.needs for text in _unused_indexes(need, trusted)]
    return warnings + list(dict.fromkeys(unused))


def _doubts(
    frame: DataFrame, stand_ins: Mapping[int, Source], heavy: Mapping[int, Column], facts: Physical
) -> dict[str, str]:
    """Returns, by label, why a column cannot be shown to be late."""
    doubts = {}
    for key, kind in facts.unknown.items():
        doubts[heavy[key].label] = f"its values enter {kind}, a step that this release does not know"
    for rdd_id in statement.cached_rdd_ids(frame):
        if rdd_id in stand_ins:
            for column in stand_ins[rdd_id].columns.values():
                doubts[column.label] = "it is read through a cache"
    return doubts


def _selection(need: Need, outputs: Sequence[Output]) -> Selection:
    scanned = {wanted.column.name for wanted in need.columns if wanted.column}
    fetched = {
        lookup.column for output in outputs for lookup in output.lookups if lookup.table is need.source.table
    }
    return Selection(tuple(sorted(scanned | fetched)), need.filters)


def _inherited_metadata(
    rewritten: Rewritten, outputs: Sequence[Output], sources: Mapping[str, Source]
) -> dict[bytes, bytes]:
    """Returns the schema metadata of the sources whose columns are passed through, where they agree.

    Such metadata often describes the columns, so it is left out if one of their names now has another type.
    """
    values: dict[bytes, set[bytes]] = {}
    passed_through = {origin.source for column in rewritten.columns for origin in column.origins}
    for name in passed_through:
        source = sources[name]
        namesakes = [(output.field, source.columns.get(output.field.name)) for output in outputs]
        if all(column is None or column.field.type == field.type for field, column in namesakes):
            for key, value in source.metadata.items():
                values.setdefault(key, set()).add(value)
    return {key: found.pop() for key, found in values.items() if len(found) == 1}


def _require_indexes(trusted: Sequence[str], sources: Mapping[str, Source]) -> None:
    for name in trusted:
        if all(len(source.untrusted_indexes([name])) == len(source.indexes) for source in sources.values()):
            known = [index for source in sources.values() for index in source.indexes]
            raise JobError(f"trust_indexes names {name!r}, which no source has. {choices(name, known)}")


def _unused_indexes(need: Need, trusted: Sequence[str]) -> list[str]:
    source = need.source
    return [
        f"The index {name} of {source.name} is not used, because an index that an older release of Lance has "
        f"written can hide rows. If pylance 15 has built it and no older release writes to the table, set "
        f"trust_indexes=[{name!r}]."
        for name in (source.untrusted_indexes(trusted) if need.filters else ())
        if any(f"`{column}` " in text for column in source.indexes[name] for text in need.filters)
    ]


def _result_field(column: ResultColumn, data_type: DataType) -> pa.Field:
    """Returns a result column's field. One that is passed through keeps its source's, and any other is nullable."""
    try:
        computed = _arrow_type(data_type)
    except _NoArrowType:
        raise JobError(
            f"Lance has no type for column {column.name!r} ({data_type.simpleString()}). CAST it."
        ) from None
    fields = [origin.field for origin in column.origins]
    if not fields:
        return pa.field(column.name, computed)
    nullable = column.padded or any(field.nullable for field in fields)
    # The branches of a union may differ in ways that Spark cannot see.
    widest = _widest(fields)
    if widest is not None:
        return unmarked(widest).with_name(column.name).with_nullable(nullable)
    if any(spark_type(field.type) is None for field in fields):
        raise JobError(
            f"Column {column.name!r} unites different types: {', '.join(str(f.type) for f in fields)}."
        )
    return pa.field(column.name, computed, nullable)


def _widest(fields: Sequence[pa.Field]) -> pa.Field | None:
    """Returns a field that can hold the values of all the others, if there is one."""
    for candidate in fields:
        if all(field.type == candidate.type or _is_narrower(field.type, candidate.type) for field in fields):
            return candidate
    return None


def _arrow_type(data_type: DataType) -> pa.DataType:
    """Returns the Arrow type, with every part nullable."""
    if isinstance(data_type, ArrayType):
        return pa.list_(pa.field("element", _arrow_type(data_type.elementType)))
    if isinstance(data_type, MapType):
        return pa.map_(_arrow_type(data_type.keyType), _arrow_type(data_type.valueType))
    if isinstance(data_type, StructType):
        return pa.struct([(field.name, _arrow_type(field.dataType)) for field in data_type])
    if isinstance(data_type, TimestampType):
        return pa.timestamp("us", "UTC")
    if data_type.typeName() == "variant":
        raise _NoArrowType
    try:
        kind = spark_type(to_arrow_type(data_type))
    except TypeError:
        raise _NoArrowType from None
    if kind is None:
        raise _NoArrowType
    return kind


def _is_narrower(kind: pa.DataType, other: pa.DataType) -> bool:
    """Whether `other` can hold every value of `kind`, without a check of the values."""
    is_restricted = plain_type(other) != other or "fixed_size" in str(other) or "halffloat" in str(other)
    return not is_restricted and fits(kind, other, by_value=False)


def _heavy_values(rewritten: Rewritten) -> list[tuple[Column, int]]:
    """Returns the heavy columns whose values the scans give to Spark, each with its attribute's key."""
    heavy = []
    for need in rewritten.needs:
        for wanted, key in zip(need.columns, need.keys, strict=True):
            if wanted.column and wanted.is_heavy_value:
                heavy.append((wanted.column, key))
    return heavy


def _explain(rewritten: Rewritten, facts: Physical, warnings: list[str]) -> Explanation:
    fetched = _heavy_fetched(rewritten)
    held = _heavy_values(rewritten)
    shuffled = {column.label: facts.moved[key] for column, key in held if key in facts.moved}
    not_late = dict.fromkeys(
        sorted(_heavy_scanned(rewritten) - fetched),
        "is not in the result as it is. The query reads it at the scan, and does not shuffle it.",
    )
    for label, where in shuffled.items():
        not_late[label] = f"is shuffled, because the query needs its bytes in or after: {where}"
    for column, key in held:
        if key not in facts.in_python:
            continue
        reason = _about_python_step(facts.in_python[key])
        if column.label in shuffled:
            reason += f" It {not_late[column.label]}"
        not_late[column.label] = reason
    scans = [
        ScanSummary(need.source.name, list(map(_describe, need.columns)), list(need.filters), need.limit)
        for need in rewritten.needs
    ]
    late = sorted(fetched - set(shuffled))
    return Explanation(late, not_late, sorted(shuffled), scans, facts.joins, warnings)


def _heavy_fetched(rewritten: Rewritten) -> set[str]:
    """Returns the labels of the heavy columns that are fetched by address."""
    origins = [origin for column in rewritten.columns if column.addresses for origin in column.origins]
    return {origin.label for origin in origins if origin.is_heavy}


def _heavy_scanned(rewritten: Rewritten) -> set[str]:
    """Returns the labels of the heavy columns that a scan reads, in any form."""
    columns = [wanted.column for need in rewritten.needs for wanted in need.columns]
    return {column.label for column in columns if column and column.is_heavy}


def _about_python_step(kind: str) -> str:
    """`kind` is a node's name, such as MapInPandas or FlatMapGroupsInArrow."""
    _, _, library = kind.rpartition("In")
    method = f"applyIn{library}" if "Group" in kind else f"mapIn{library}"
    return (
        f"goes through {method}, which ends late fetch: Spark carries its bytes up to that step, and whatever "
        "comes out of it. A transform gets them after the last shuffle instead."
    )


def _describe(wanted: ScanColumn) -> str:
    if wanted.column is None:
        if wanted.form is Form.ADDRESS:
            return "row addresses"
        return str(wanted.form.value)
    if wanted.form is Form.VALUE:
        return wanted.column.name
    return f"{wanted.form.value}({wanted.column.name})"


def _require_late(
    names: Sequence[str], sources: Mapping[str, Source], explanation: Explanation, doubts: Mapping[str, str]
) -> None:
    for name in names:
        named = [column for source in sources.values() for column in source.named(name)]
        if not named:
            labels = [column.label for source in sources.values() for column in source.columns.values()]
            raise JobError(f"require_late names {name!r}, which no source has. {choices(name, labels)}")
        for column in named:
            if column.label in explanation.shuffled_columns:
                raise JobError(f"{column.label} must be late, but it {explanation.not_late[column.label]}")
            if column.label in doubts:
                raise JobError(
                    f"{column.label} must be late, but that cannot be shown: {doubts[column.label]}."
                )
