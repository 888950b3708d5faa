"""Column names: which ones Lance can store, and how a result's names are matched to a table's."""

from collections import Counter
from collections.abc import Sequence

import pyarrow as pa

from lance_late_fetch.errors import JobError

RESERVED = ("_rowid", "_rowaddr", "_rowoffset", "_row_created_at_version", "_row_last_updated_at_version")
#: In the metadata of the columns by which a table is bucketed.
BUCKET_MARK = b"airflow-lance:bucket"


def require_distinct(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise JobError(f"The result has two columns named {name!r}. Rename one with AS, or drop it.")


def check_names(names: Sequence[str]) -> None:
    require_distinct(names)
    for name in names:
        if not name or "." in name or "`" in name or name in RESERVED:
            raise JobError(f"Lance cannot store a column named {name!r}. Rename it with AS.")


def find_name(name: str, names: Sequence[str]) -> str | None:
    """Returns the table's spelling of a name. As in Spark, letter case matters only where it has to."""
    if name in names:
        return name
    alike = [other for other in names if other.lower() == name.lower()]
    if len(alike) != 1:
        return None
    return alike[0]


def portable(field: pa.Field) -> pa.Field:
    """Returns a field without the metadata that holds only in the table that it came from."""
    unfit = [b"lance:field_id", b"airflow-lance:digits", BUCKET_MARK]
    if field.nullable:
        unfit.append(b"lance-schema:unenforced-primary-key")
    return without_metadata(field, *unfit)


def without_metadata(field: pa.Field, *prefixes: bytes) -> pa.Field:
    kept = {key: value for key, value in (field.metadata or {}).items() if not key.startswith(prefixes)}
    if field.metadata:
        return field.with_metadata(kept)
    return field


def with_bucket_mark_of(model: pa.Field, field: pa.Field) -> pa.Field:
    if BUCKET_MARK not in (model.metadata or {}):
        return field
    return field.with_metadata({**(field.metadata or {}), BUCKET_MARK: model.metadata[BUCKET_MARK]})
