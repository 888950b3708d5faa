"""Field ids. A data file names its columns by these ids alone."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from lance.schema import LanceSchema

from lance_late_fetch.spec.hashing import digest

if TYPE_CHECKING:
    from lance.lance.schema import LanceField

#: The id that a data file lists for a field that is dropped, or whose values another file has taken over.
DROPPED_FIELD = -2
#: Field id → the field's path, and the type of its top-level column.
Layout = dict[int, tuple[tuple[str, ...], str]]


def field_ids(field: "LanceField") -> set[int]:
    """Returns the ids of a field and of all fields nested in it."""
    return {field.id()}.union(*map(field_ids, field.children()))


def top_field(schema: LanceSchema, name: str) -> "LanceField":
    field = schema.field(f"`{name}`")
    assert field is not None
    return field


def column_ids(schema: LanceSchema) -> dict[str, set[int]]:
    return {field.name(): field_ids(field) for field in schema.fields()}


def layout_of(schema: LanceSchema) -> Layout:
    def describe(field: "LanceField", path: tuple[str, ...], kind: pa.DataType) -> Layout:
        found: Layout = {field.id(): (path, str(kind))}
        for child in field.children():  # a top-level type spells out its children's
            found |= describe(child, (*path, child.name()), kind)
        return found

    tops = zip(schema.fields(), schema.to_pyarrow(), strict=True)
    return {id_: what for f, arrow in tops for id_, what in describe(f, (f.name(),), arrow.type).items()}


def schema_hash(schema: pa.Schema) -> str:
    """Returns a hash of the columns, with their types and metadata."""

    def describe(field: pa.Field) -> object:
        children = [describe(field.type.field(at)) for at in range(field.type.num_fields)]
        return str(field), repr(sorted((field.metadata or {}).items())), children

    return digest(list(map(describe, schema)))


def without_columns(schema: LanceSchema, names: Collection[str]) -> LanceSchema:
    """Returns a schema that lacks some columns, and keeps the ids of the others."""
    # Lance has no method for this. A schema pickles as its metadata and one message per field, depth first.
    reduced: Any = schema.__reduce__()
    rebuild, (metadata, *messages) = reduced
    paths = [path for path, _ in layout_of(schema).values()]
    kept: LanceSchema = rebuild(
        metadata, *(m for m, path in zip(messages, paths, strict=True) if path[0] not in names)
    )
    return kept
