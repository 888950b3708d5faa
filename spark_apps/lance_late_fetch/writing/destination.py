"""Matching a result's columns to the target's, before anything is written."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from lance_late_fetch.arrow.cast import conform, conform_column
from lance_late_fetch.arrow.types import fits, is_blob_type, is_legacy_blob, walk
from lance_late_fetch.commit.atomicity import require_atomic_commits
from lance_late_fetch.errors import STORE_ERRORS, JobError, brief, choices
from lance_late_fetch.spec import increment
from lance_late_fetch.spec.job import Target
from lance_late_fetch.spec.table import Location
from lance_late_fetch.table import pins as tables
from lance_late_fetch.table.contention import is_conflict, rounds
from lance_late_fetch.writing.partition import Partition, natural_type, typed_value

log = logging.getLogger(__name__)

_RESERVED = ("_rowid", "_rowaddr", "_rowoffset", "_row_created_at_version", "_row_last_updated_at_version")
_LAST_VERSION_WITH_LEGACY_BLOBS = "2.1"


@dataclass(frozen=True)
class Destination:
    location: Location
    schema: pa.Schema
    partition: Partition
    #: For each column of the schema, the result's column that fills it.
    filled_by: tuple[str | None, ...]
    exists: bool
    #: Columns of the schema that the table does not have yet.
    additions: tuple[pa.Field, ...] = ()
    #: The file version of a new table. None is Lance's default.
    storage_version: str | None = None

    def arrange(self, columns: dict[str, pa.Array], rows: int) -> Iterator[pa.RecordBatch]:
        """A batch of the result, as the target stores it."""
        step = max(rows, 1)
        for field, name in zip(self.schema, self.filled_by, strict=True):
            if name is not None and pa.types.is_dictionary(field.type):
                capacity = 2 ** (field.type.index_type.bit_width - 1) - 1
                if step > capacity and len(conform(columns[name], field.type.value_type).unique()) > capacity:
                    step = capacity
        for start in range(0, rows, step):
            part = {name: array.slice(start, step) for name, array in columns.items()}
            yield self._arranged(part, min(step, rows - start))

    def _arranged(self, columns: dict[str, pa.Array], rows: int) -> pa.RecordBatch:
        arrays = []
        for field, name in zip(self.schema, self.filled_by, strict=True):
            if name is not None:
                array = columns[name]
            else:
                array = pa.repeat(self.partition.values.get(field.name, pa.scalar(None)), rows)
            arrays.append(conform_column(array, field))
        batch = pa.record_batch(arrays, schema=self.schema)
        self.partition.require(batch)
        return batch


def prepare_destination(result: Sequence[pa.Field], target: Target, location: Location) -> Destination:
    """Refuses what cannot be published. It changes the table only to add columns for `merge_schema`."""
    destination = match_columns(result, target, location)
    require_atomic_commits(location)
    if not destination.additions:
        return destination
    add_columns(location, destination.additions)
    return match_columns(result, target, location)


def match_columns(result: Sequence[pa.Field], target: Target, location: Location) -> Destination:
    check_names([field.name for field in result])
    head = tables.open_if_exists(location)
    stored = list(head.schema) if head is not None else []
    stored_names = [field.name for field in stored]
    filled_by: dict[str, str] = {}
    new: list[pa.Field] = []
    for field in result:
        if target.increment and field.name.lower() == increment.COLUMN:  # that of a source
            continue
        name = find_name(field.name, stored_names)
        if name is None:
            new.append(field)
        elif name in filled_by:
            raise JobError(f"Result columns {filled_by[name]!r} and {field.name!r} both match {name!r}.")
        else:
            _require_fit(field, stored[stored_names.index(name)].type, location)
        filled_by[name or field.name] = field.name

    values = {}
    for column, value in target.partition.items():
        name = find_name(column, [field.name for field in (*stored, *new)])
        # Were it added, the rows that this run is meant to replace would be null in it, and would stay.
        is_missing = name not in stored_names and not target.increment
        if head is not None and is_missing and (head.count_rows() or not target.merge_schema):
            raise JobError(
                f"{location.uri} has no partition column {column!r}. {choices(column, stored_names)}"
            )
        if name is None:
            check_names([column])
            new.append(pa.field(name := column, natural_type(value)))
        if name in values:
            raise JobError(f"The partition names column {name!r} twice.")
        values[name] = typed_value(value, next(field for field in (*stored, *new) if field.name == name))

    if head is not None:
        unasked = [field.name for field in new if not (target.increment and field.name == increment.COLUMN)]
        if unasked and not target.merge_schema:
            raise JobError(
                f"{location.uri} has no column {', '.join(map(repr, unasked))}. "
                "Set merge_schema to add it, or leave it out of the result."
            )
        new = [field.with_nullable(True) for field in new]
    for field in stored:
        if field.name not in (*filled_by, *values, increment.COLUMN):
            if not field.nullable:
                raise JobError(f"The result lacks column {field.name!r}, which {location.uri} requires.")
            log.warning(
                "The result lacks the target's column %r, so it is null in this run's rows.", field.name
            )
    schema = pa.schema([*stored, *map(_portable, new)])
    return Destination(
        location,
        schema,
        Partition(values),
        tuple(filled_by.get(name) for name in schema.names),
        exists=head is not None,
        additions=tuple(schema)[len(stored) :] if head is not None else (),
        storage_version=_storage_version(schema) if head is None else None,
    )


def prepare_columns(fields: Sequence[pa.Field], location: Location) -> list[str]:
    """Makes sure that the table can take these columns, and returns its names for them."""
    check_names([field.name for field in fields])
    require_atomic_commits(location)
    names = tables.open_latest(location).schema.names
    add_columns(
        location, [_portable(f.with_nullable(True)) for f in fields if find_name(f.name, names) is None]
    )
    schema = tables.open_latest(location).schema
    stored = [schema.field(find_name(field.name, schema.names)) for field in fields]
    for field, existing in zip(fields, stored, strict=True):
        _require_fit(field, existing.type, location)
    return [field.name for field in stored]


def _require_fit(field: pa.Field, kind: pa.DataType, location: Location) -> None:
    if not fits(field.type, kind):
        raise JobError(
            f"Column {field.name!r} is {field.type} in the result but {kind} in {location.uri}, "
            "which could lose data. Cast it, or write to another table."
        )


def add_columns(location: Location, fields: Sequence[pa.Field]) -> None:
    """Adds null columns, unless another run has added them meanwhile."""
    for _ in rounds(f"add columns to {location.uri}"):
        head = tables.open_latest(location)
        missing = [field for field in fields if field.name not in head.schema.names]
        if not missing:
            return
        try:
            head.add_columns(pa.schema(missing))
        except STORE_ERRORS as error:
            if not is_conflict(error):
                raise JobError(
                    f"Cannot add {[f.name for f in missing]} to {location.uri}: {brief(error)}"
                ) from None


def require_distinct(names: Sequence[str]) -> None:
    for index, name in enumerate(names):
        if name in names[:index]:
            raise JobError(f"The result has two columns named {name!r}. Rename one with AS, or drop it.")


def check_names(names: Sequence[str]) -> None:
    require_distinct(names)
    for name in names:
        if not name or "." in name or "`" in name or name in _RESERVED:
            raise JobError(f"Lance cannot store a column named {name!r}. Rename it with AS.")


def find_name(name: str, names: Sequence[str]) -> str | None:
    """As in Spark, case matters only where it has to."""
    alike = [other for other in names if other.lower() == name.lower()]
    return name if name in names else alike[0] if len(alike) == 1 else None


def _portable(field: pa.Field) -> pa.Field:
    """Without the metadata that holds only in the table that the field came from."""
    unfit = (b"lance:field_id", *([b"lance-schema:unenforced-primary-key"] if field.nullable else []))
    kept = {key: value for key, value in (field.metadata or {}).items() if not key.startswith(unfit)}
    return field.with_metadata(kept) if field.metadata else field


def _storage_version(schema: pa.Schema) -> str | None:
    """The newest file version would turn blobs of the older encoding into the newer one."""
    fields = [nested for field in schema for nested in walk(field)]
    needs_newest = any(is_blob_type(f.type) or pa.types.is_map(f.type) for f in fields)
    return _LAST_VERSION_WITH_LEGACY_BLOBS if any(map(is_legacy_blob, fields)) and not needs_newest else None
