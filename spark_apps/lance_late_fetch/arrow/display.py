"""Values as a preview or an error shows them."""

import math

import pyarrow as pa
import pyarrow.compute as pc

from lance_late_fetch.arrow.cast import conform
from lance_late_fetch.arrow.types import is_nanosecond, plain_type
from lance_late_fetch.errors import JobError

_LONGEST = 60
_BYTES_SHOWN = 12

Shown = str | int | float | bool | None


def cut_short(array: pa.Array) -> list[Shown]:
    """Returns values that fit JSON. A long one is cut, and says how long it is."""
    plain = conform(array, plain_type(array.type))
    if is_nanosecond(plain.type):
        plain = plain.cast(pa.string())
    return [_shown(python_value(value)) for value in plain]


def python_value(value: pa.Scalar) -> object:
    """Returns text for a date that Python cannot hold."""
    try:
        return value.as_py()
    except OverflowError:
        if pa.types.is_temporal(value.type):
            return value.cast(pa.string()).as_py()
        return "(has a date outside the years 1 to 9999)"


def require_python_dates(partitions: pa.Table) -> pa.Table:
    """Returns the table, unless it has a date that Python cannot hold."""
    for name, column in zip(partitions.column_names, partitions.columns, strict=True):
        ends = pc.min_max(column).values() if pa.types.is_temporal(column.type) else ()
        for value in ends:
            try:
                value.as_py()
            except OverflowError:
                raise JobError(
                    f"Partition column {name!r} has the value {python_value(value)}, which is outside the years 1 "
                    "to 9999. Fix those rows, or leave them out."
                ) from None
    return partitions


def _shown(value: object) -> Shown:
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, bytes):
        return f"0x{value[:_BYTES_SHOWN].hex()}" + f"… ({len(value):,} bytes)" * (len(value) > _BYTES_SHOWN)
    if len(text := str(value)) <= _LONGEST:
        return text
    if isinstance(value, list):
        size = f"{len(value):,} items"
    else:
        size = f"{len(text):,} characters"
    return f"{text[:_LONGEST]}… ({size})"
