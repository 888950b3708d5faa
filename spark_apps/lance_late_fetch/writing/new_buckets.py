"""Gives a new table the buckets that were asked for."""

import logging

import pyarrow as pa

from lance_late_fetch.arrow.spark_hash import is_hashable
from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.reading.buckets import Buckets
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.table.columns import BUCKET_MARK, find_name, without_metadata

log = logging.getLogger(__name__)


def with_buckets(schema: pa.Schema, new_table: NewTable) -> pa.Schema:
    """Marks the key's columns, and no others."""
    fields = [without_metadata(field, BUCKET_MARK) for field in schema]
    buckets = _asked_for(schema, new_table)
    if buckets:
        fields = list(map(buckets.marked, fields))
    return pa.schema(fields, schema.metadata)


def have_the_same_buckets(one: pa.Schema, other: pa.Schema) -> bool:
    return str(Buckets.of(one)) == str(Buckets.of(other))


def warn_of_other_buckets(stored: pa.Schema, new_table: NewTable, uri: str) -> None:
    buckets = Buckets.of(stored)
    wanted = [find_name(name, stored.names) for name in new_table.bucket_by]
    if not wanted or (buckets and buckets.names == wanted and buckets.count == new_table.buckets):
        return
    log.warning(
        "%s exists with %s, so bucket_by has no effect. To change that, overwrite it with replace_schema.",
        uri,
        buckets or "no buckets",
    )


def warn_of_lost_buckets(stored: pa.Schema, new_table: NewTable, uri: str) -> None:
    buckets = Buckets.of(stored)
    if buckets and not new_table.bucket_by:
        log.warning("Replacing the schema of %s drops its %s. To keep them, give bucket_by.", uri, buckets)


def _asked_for(schema: pa.Schema, new_table: NewTable) -> Buckets | None:
    if new_table.buckets is None:
        return None
    key = {}
    for wanted in new_table.bucket_by:
        name = find_name(wanted, schema.names)
        if name is None:
            raise JobError(
                f"bucket_by names {wanted!r}, which the table lacks. {choices(wanted, schema.names)}"
            )
        field = schema.field(name)
        if not is_hashable(field):
            raise JobError(
                f"bucket_by names {name!r}, which is {field.type}. Bucket by strings, binaries, integers, decimals, "
                "booleans, date32, or timestamps and durations without nanoseconds."
            )
        key[name] = field
    return Buckets(tuple(key.values()), new_table.buckets)
