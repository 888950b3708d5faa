"""The rows that a run replaces. They are found by comparing values in Arrow, so no filter text is built."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import reduce

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from lance_late_fetch.arrow.cast import conform
from lance_late_fetch.arrow.types import is_text, plain_type
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.addresses import ADDRESS, OFFSET_MASK, addresses_of
from lance_late_fetch.spec.values import PartitionValue, partition_text
from lance_late_fetch.table.columns import find_name


@dataclass(frozen=True)
class Partition:
    """Column → value, in the column's type. With no column, it is the whole table."""

    values: Mapping[str, pa.Scalar]

    @property
    def text(self) -> dict[str, str | None]:
        return {
            column: str(value.as_py()) if value.is_valid else None for column, value in self.values.items()
        }

    def contains(self, batch: pa.RecordBatch) -> pa.Array:
        """Returns for each row whether it is in the partition."""
        columns = [(conform(batch[name], value.type), value) for name, value in self.values.items()]
        tests = [
            pc.equal(array, value).fill_null(False) if value.is_valid else array.is_null()
            for array, value in columns
        ]
        return reduce(pc.and_, tests, pa.repeat(True, batch.num_rows))

    def require(self, batch: pa.RecordBatch) -> None:
        inside = self.contains(batch)
        if inside.false_count:
            row = batch.select(list(self.values)).filter(pc.invert(inside))[:1].to_pylist()[0]
            raise JobError(
                f"The result has a row with {row}, outside the partition {self.text} that this run "
                "replaces. Filter the query to the partition, or leave its columns out of the result."
            )

    def offsets_in(self, fragment: lance.LanceFragment) -> NDArray[np.int64]:
        """Returns the offsets of the partition's live rows."""
        batches = fragment.to_batches(columns=list(self.values), with_row_address=True)
        found = [addresses_of(batch[ADDRESS].filter(self.contains(batch))) for batch in batches]
        return np.asarray(np.concatenate([np.empty(0, np.int64), *found]) & OFFSET_MASK)


def partition_in(schema: pa.Schema, values: Mapping[str, PartitionValue]) -> Partition | None:
    """Returns a partition in the types of a table. None if the table lacks one of its columns."""
    names = {name: value for column, value in values.items() if (name := find_name(column, schema.names))}
    if len(names) < len(values):
        return None
    return Partition({name: typed_value(value, schema.field(name)) for name, value in names.items()})


def natural_type(column: str, value: PartitionValue) -> pa.DataType:
    """Returns the type for a partition column that neither the result nor the target has."""
    if value is None:
        raise JobError(
            f"A null does not tell the type of the new partition column {column!r}. Select it in the query."
        )
    return pa.scalar(value).type


def typed_value(value: PartitionValue, field: pa.Field) -> pa.Scalar:
    kind = plain_type(field.type)
    tests = is_text, types.is_integer, types.is_boolean, types.is_date, types.is_timestamp
    if not any(test(kind) for test in tests):
        raise JobError(
            f"Partition column {field.name!r} is {field.type}. "
            "Partition by a string, integer, boolean, date or timestamp column."
        )
    text = partition_text(value)
    if text is None:
        return pa.scalar(None, kind)
    try:
        if is_text(kind):
            return pa.scalar(text, kind)
        if types.is_timestamp(kind):
            return pa.scalar(_moment(text), pa.timestamp("us", "UTC")).cast(kind)
        if types.is_date(kind):
            moment = datetime.fromisoformat(text.strip())
            if moment.time() != datetime.min.time():
                raise ValueError("it has a time of day")
            return pa.scalar(moment.date(), kind)
        return pa.scalar(text.strip()).cast(kind)
    except ValueError as error:
        raise JobError(
            f"{value!r} is no value of partition column {field.name!r} ({kind}): {error}"
        ) from None


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text.strip())
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
