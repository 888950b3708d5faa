"""The rows that a run replaces. They are found by comparing values in Arrow, so no filter text is built."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from lance_late_fetch.arrow.cast import conform, conform_column
from lance_late_fetch.arrow.display import python_value, require_python_dates
from lance_late_fetch.arrow.types import is_text, plain_type
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.addresses import ADDRESS, OFFSET_MASK, addresses_of
from lance_late_fetch.reading.conditions import Condition, is_comparable, one_of
from lance_late_fetch.spec.values import PartitionText, PartitionValue, partition_text
from lance_late_fetch.table.columns import find_name


class RowsByValue(ABC):
    """Rows that are named by their values in some columns."""

    @property
    @abstractmethod
    def columns(self) -> list[str]: ...

    @property
    @abstractmethod
    def conditions(self) -> list[Condition]:
        """Conditions that all of these rows meet."""

    @abstractmethod
    def contains(self, batch: pa.RecordBatch) -> pa.Array:
        """Returns for each row of a batch whether it is one of these rows."""

    def offsets_in(self, fragment: lance.LanceFragment) -> NDArray[np.int64]:
        """Returns the offsets of these rows in a fragment, without the deleted ones."""
        batches = fragment.to_batches(columns=self.columns, with_row_address=True)
        found = [addresses_of(batch[ADDRESS].filter(self.contains(batch))) for batch in batches]
        return np.asarray(np.concatenate([np.empty(0, np.int64), *found]) & OFFSET_MASK)


@dataclass(frozen=True, eq=False)
class Partitions(RowsByValue):
    """Several partitions, one in each row of a table."""

    keys: pa.Table

    @property
    def columns(self) -> list[str]:
        return list(self.keys.column_names)

    @cached_property
    def conditions(self) -> list[Condition]:
        return [one_of(name, self.keys[name].combine_chunks()) for name in self.columns]

    @property
    def texts(self) -> list[PartitionText]:
        rows = require_python_dates(self.keys).to_pylist()
        return [{name: value_text(value) for name, value in row.items()} for row in rows]

    def contains(self, batch: pa.RecordBatch) -> pa.Array:
        # Each key and each row gets a number. After each column, equal numbers mean equal values so far.
        count = len(self.keys)
        numbers = np.zeros(len(self.keys) + batch.num_rows, np.int64)
        for name, keys in zip(self.columns, self.keys.columns, strict=True):
            values = pa.concat_arrays([keys.combine_chunks(), conform(batch[name], keys.type)])
            codes = values.dictionary_encode(null_encoding="encode").indices.to_numpy()
            _, numbers = np.unique(numbers * len(values) + codes, return_inverse=True)
        return pa.array(np.isin(numbers[count:], numbers[:count]))


@dataclass(frozen=True)
class Partition(RowsByValue):
    """Column → value, in the column's type. With no column, it is the whole table."""

    values: Mapping[str, pa.Scalar]

    @property
    def columns(self) -> list[str]:
        return list(self.values)

    @cached_property
    def conditions(self) -> list[Condition]:
        return [one_of(name, pa.repeat(value, 1)) for name, value in self.values.items()]

    @property
    def text(self) -> PartitionText:
        return {column: value_text(value.as_py()) for column, value in self.values.items()}

    def contains(self, batch: pa.RecordBatch) -> pa.Array:
        inside = pa.repeat(True, batch.num_rows)
        for name, value in self.values.items():
            array = conform(batch[name], value.type)
            if value.is_valid:
                matches = pc.equal(array, value).fill_null(False)
            else:
                matches = array.is_null()
            inside = pc.and_(inside, matches)
        return inside

    def require(self, batch: pa.RecordBatch) -> None:
        inside = self.contains(batch)
        if inside.false_count:
            outside = batch.select(self.columns).filter(pc.invert(inside))
            row = {name: python_value(outside[name][0]) for name in self.columns}
            raise JobError(
                f"The result has a row with {row}, outside the partition {self.text} that this run "
                "replaces. Filter the query to the partition, or leave its columns out of the result."
            )


def distinct_rows(batch: pa.RecordBatch, columns: pa.Schema) -> tuple[pa.Table, list[int]]:
    """Returns each combination of values that a batch has in these columns, and how many rows have it."""
    arrays = {str(at): conform_column(batch[field.name], field) for at, field in enumerate(columns)}
    groups = pa.table(arrays).group_by(list(arrays), use_threads=False).aggregate([([], "count_all")])
    return groups.select(list(arrays)).rename_columns(columns.names), groups["count_all"].to_pylist()


def rows_by_values(batch: pa.RecordBatch, columns: pa.Schema) -> dict[tuple[object, ...], int]:
    """Returns what `distinct_rows` does, as Python's values."""
    keys, sizes = distinct_rows(batch, columns)
    return {
        tuple(key.values()): size
        for key, size in zip(require_python_dates(keys).to_pylist(), sizes, strict=True)
    }


def partition_in(schema: pa.Schema, values: Mapping[str, PartitionValue]) -> Partition | None:
    """Returns a partition in the types of a table. None if the table lacks one of its columns."""
    names = {name: value for column, value in values.items() if (name := find_name(column, schema.names))}
    if len(names) < len(values):
        return None
    return Partition({name: typed_value(value, schema.field(name)) for name, value in names.items()})


def partitions_in(schema: pa.Schema, partitions: Sequence[PartitionText]) -> RowsByValue | None:
    """The same for one or more partitions by the same columns."""
    typed = [each for values in partitions if (each := partition_in(schema, values))]
    if len(typed) < len(partitions):
        return None
    if len(typed) == 1:
        return typed[0]
    return Partitions(
        pa.table({name: pa.array([each.values[name] for each in typed]) for name in typed[0].columns})
    )


def natural_type(column: str, value: PartitionValue) -> pa.DataType:
    """Returns the type for a partition column that neither the result nor the target has."""
    if value is None:
        raise JobError(
            f"A null does not tell the type of the new partition column {column!r}. Select it in the query."
        )
    return pa.scalar(value).type


def partition_type(field: pa.Field) -> pa.DataType:
    """Returns the type in which a partition column's values are compared."""
    if not is_comparable(field.type):
        raise JobError(
            f"Partition column {field.name!r} is {field.type}. "
            "Partition by a string, integer, boolean, date or timestamp column."
        )
    return plain_type(field.type)


def typed_value(value: PartitionValue, field: pa.Field) -> pa.Scalar:
    kind = partition_type(field)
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
    except (ValueError, OverflowError) as error:
        raise JobError(
            f"{value!r} is no value of partition column {field.name!r} ({kind}): {error}"
        ) from None


def value_text(value: object) -> str | None:
    if value is None:
        return None
    return str(value)


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text.strip())
    if moment.tzinfo:
        return moment.astimezone(UTC)
    return moment.replace(tzinfo=UTC)
