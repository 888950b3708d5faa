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
from lance_late_fetch.reading.fetch import ADDRESS, OFFSET_MASK, addresses_of
from lance_late_fetch.spec.job import PartitionValue, partition_text


@dataclass(frozen=True)
class Partition:
    """Column → value, in the column's type. With no column, it is the whole table."""

    values: Mapping[str, pa.Scalar]

    @property
    def text(self) -> dict[str, str]:
        return {column: str(value.as_py()) for column, value in self.values.items()}

    def contains(self, batch: pa.RecordBatch) -> pa.Array:
        tests = [
            pc.equal(conform(batch[name], v.type), v).fill_null(False) for name, v in self.values.items()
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
        """Physical offsets of the partition's live rows."""
        batches = fragment.to_batches(columns=list(self.values), with_row_address=True)
        found = [addresses_of(batch[ADDRESS].filter(self.contains(batch))) for batch in batches]
        return np.asarray(np.concatenate([np.empty(0, np.int64), *found]) & OFFSET_MASK)


def natural_type(value: PartitionValue) -> pa.DataType:
    """The type of a partition column that neither the result nor the target has."""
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
