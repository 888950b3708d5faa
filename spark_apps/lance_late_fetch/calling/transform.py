"""The user's transform, and one call of it."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lance_late_fetch import user_code
from lance_late_fetch.arrow.cast import conform, conform_column, copy_of, one_array, same_values
from lance_late_fetch.arrow.display import python_value
from lance_late_fetch.arrow.types import fits, is_blob_type, plain_type
from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.reading.addresses import NO_ROW, OFFSET_MASK, Addresses
from lance_late_fetch.reading.assemble import Lookup, Rows
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.values import Value, counted
from lance_late_fetch.table.columns import find_name
from lance_late_fetch.task_place import current

#: The column by which a `per_row` transform says which input each of its rows is of.
INPUT = "_input"
_LARGEST_KEY_BYTES = 128


class BrokenContract(JobError):
    """The transform would fail so on any row."""


@dataclass(frozen=True)
class Call:
    """What one call of a transform has returned."""

    columns: dict[str, pa.Array]
    count: int
    #: The columns that it got, with the values that they had before the call.
    given: pa.RecordBatch
    #: The given columns that came back with the same values, and those of them that are the very same arrays.
    unchanged: set[str]
    untouched: set[str]
    #: For each row, the number of the given row that it was made from. None unless the transform has said so.
    inputs: np.ndarray | None = None


@dataclass(frozen=True)
class Transform:
    code: user_code.Code
    #: The columns that the query gives it.
    inputs: tuple[pa.Field, ...]
    #: Tasks with the same owner share one instance of a class, if they run in one worker process.
    owner: str
    arguments: Mapping[str, Value] = field(default_factory=dict)
    #: Whether it must return one row for each that it gets, in their order.
    is_in_order: bool = False
    #: A light column of the first source, by which an error can name a row.
    key: Lookup | None = None

    @property
    def name(self) -> str:
        return str(user_code.name_of(self.code))

    def is_per_row(self) -> bool:
        """It imports the user's module, so ask it on a worker."""
        current.use_own_gpus()
        return getattr(user_code.load(self.code), "per_row", False) is True

    def set_up(self) -> Any:
        """Spark reuses a worker's process, so a class is set up once for all its tasks."""
        current.use_own_gpus()
        found = user_code.load(self.code)
        if not inspect.isclass(found):
            return found
        key = found.__qualname__, self.owner
        if key not in _instance:
            _instance.clear()
            try:
                _instance[key] = found(**self.arguments)
            except Exception as error:  # noqa: BLE001
                raise user_code.failure(f"Setting up transform {self.name} failed", error) from None
        return _instance[key]

    def call(self, rows: Rows) -> Call:
        """Calls the transform on a copy, and keeps none of its memory.

        Libraries such as NumPy and faiss write into Arrow's buffers, during this call or a later one.
        """
        given = pa.record_batch({f.name: conform(rows.columns[f.name], shown(f.type)) for f in self.inputs})
        lent = pa.record_batch(list(map(copy_of, given.columns)), schema=given.schema)
        numbers_its_rows = self.is_per_row() and not self.is_in_order
        if numbers_its_rows:
            lent = lent.append_column(INPUT, pa.array(np.arange(rows.count)))
        result = self._result_for(lent, rows)
        # Of two columns with one name the later wins, so that `append_column` also refreshes.
        returned = dict(zip(result.column_names, map(one_array, result.columns), strict=True))
        inputs = None
        if numbers_its_rows:
            inputs = self._inputs_in(returned.pop(INPUT, None), result.num_rows, rows)
        shared = returned.keys() & set(given.schema.names)
        unchanged = {name for name in shared if same_values(returned[name], given[name])}
        untouched = {name for name in unchanged if _is_same_array(returned[name], lent[name])}
        columns = {name: given[name] if name in untouched else copy_of(a) for name, a in returned.items()}
        return Call(columns, result.num_rows, given, unchanged, untouched, inputs)

    def fitted(self, call: Call, rows: Rows, fields: Sequence[pa.Field], ignored: frozenset[str]) -> Rows:
        """Returns the `fields` that a call has made. It must have left the `ignored` columns as they were."""
        if not call.count:
            return Rows({each.name: pa.nulls(0, each.type) for each in fields}, 0)
        for name in (ignored & call.columns.keys()) - call.unchanged:
            raise JobError(
                f"{self.on(rows)} changed or reordered {name!r}, which it left alone in the sample."
            )
        names = [each.name for each in fields]
        if set(call.columns) - ignored != set(names):
            raise JobError(f"{self.on(rows)} returned the columns {list(call.columns)}, not {names}.")
        try:
            columns = {each.name: _fitted(call.columns[each.name], each) for each in fields}
        except JobError as error:
            raise JobError(f"{self.on(rows)} does not fit its output schema. {error}") from None
        origins = {name: rows.origins[name] for name in call.unchanged & columns.keys() & rows.origins.keys()}
        return Rows(columns, call.count, origins=origins)

    def require_a_row_for_each(self, count: int, rows: Rows) -> None:
        if count != rows.count:
            raise JobError(
                f"{self.on(rows)} returned {counted(count, 'row')} for {rows.count}. With read_columns, and to add "
                "columns, it must return one row for each that it gets, in the same order."
            )

    def preview(self, rows: Rows) -> dict[str, pa.Array]:
        """Returns the columns that would be written, without holding them to a schema."""
        call = self.call(rows)
        passing = {name: array for name, array in rows.columns.items() if name not in call.given.schema.names}
        if passing:
            self.require_a_row_for_each(call.count, rows)
        return passing | call.columns

    def on(self, rows: Rows) -> str:
        if rows.count == 1:
            return f"Transform {self.name}, on the row {self.label_of(rows)},"
        keys = [f"{name} {array[0]} to {array[-1]}" for name, array in _light_columns(rows)][:1]
        known = _known_addresses(rows)
        if len(known):
            keys.append(f"{_place(min(known))} to {_place(max(known))}")
        return f"Transform {self.name}, on {rows.count} source rows ({'; '.join(keys)}),"

    def label_of(self, row: Rows) -> str:
        """Says which row it is, so that people can find it."""
        keys = list(_light_columns(row))[:1]
        known = _known_addresses(row)
        if len(known) and self.key:
            keys = [(self.key.column, self.key.table.reader(self.key.column).take(known))]
        words = [f"{name}={python_value(array[0])!r}" for name, array in keys]
        return " ".join([*words, *(f"({_place(address)})" for address in known)]) or "without a light column"

    def _result_for(self, batch: pa.RecordBatch, rows: Rows) -> pa.Table:
        function = self.set_up()
        if not inspect.isclass(user_code.load(self.code)):
            function = partial(function, **self.arguments)
        try:
            result = function(batch)
            if not isinstance(result, pa.RecordBatch | pa.Table | dict):
                raise TypeError(f"It returned a {type(result).__name__}, not an Arrow batch, table or dict.")
            return pa.table(result)
        except Exception as error:  # noqa: BLE001  The user's code may raise anything.
            raise user_code.failure(f"{self.on(rows)} failed", error) from None

    def _inputs_in(self, handed_on: pa.Array | None, count: int, rows: Rows) -> np.ndarray:
        if not count:
            return np.empty(0, np.int64)
        if handed_on is not None and pa.types.is_integer(handed_on.type) and not handed_on.null_count:
            inputs: np.ndarray = handed_on.to_numpy().astype(np.int64)
            if inputs.min() >= 0 and inputs.max() < rows.count:
                return inputs
        raise BrokenContract(
            f"Transform {self.name} is per_row, so each row that it returns must have the {INPUT} of the row that it "
            "was made from. Hand that column on, or give read_columns if it returns one row for each, in order."
        )


def transform_inputs(query: Query, result: pa.Schema) -> pa.Schema:
    """Returns the columns of the query's result that its transform gets."""
    for name in query.read_columns:
        if find_name(name, result.names) is None:
            raise JobError(
                f"read_columns names {name!r}, which the result lacks. {choices(name, result.names)}"
            )
    wanted = {find_name(name, result.names) for name in query.read_columns}
    return pa.schema(each for each in result if not wanted or each.name in wanted)


#: The one instance of a transform's class that this process has, by the class's name and its owner.
_instance: dict[tuple[str, str], Any] = {}


def _light_columns(rows: Rows) -> Iterator[tuple[str, pa.Array]]:
    for name, array in rows.columns.items():
        if 0 < array.nbytes < _LARGEST_KEY_BYTES * rows.count and not name.startswith("_"):
            yield name, array


def _known_addresses(rows: Rows) -> Addresses:
    if rows.addresses is None:
        return np.empty(0, np.int64)
    return np.asarray(rows.addresses[rows.addresses != NO_ROW])


def _place(address: int) -> str:
    return f"fragment {address >> 32} row {address & OFFSET_MASK}"


def _fitted(array: pa.Array, wanted: pa.Field) -> pa.Array:
    if not fits(array.type, wanted.type) and not _may_be_cast(array.type, wanted.type):
        raise JobError(f"Column {wanted.name!r} is {array.type}, not {wanted.type}.")
    return conform_column(array, wanted)


def shown(kind: pa.DataType) -> pa.DataType:
    """A transform gets bytes for a blob, and values for a dictionary."""
    if is_blob_type(kind) or pa.types.is_dictionary(kind):
        return plain_type(kind)
    return kind


def _may_be_cast(given: pa.DataType, wanted: pa.DataType) -> bool:
    """Python makes every number 64 bits wide. The cast checks each value."""
    if pa.types.is_list(given) and wanted.num_fields == 1 and not pa.types.is_struct(wanted):
        return _may_be_cast(given.value_type, wanted.value_type)
    return all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in (given, wanted))


def _is_same_array(one: pa.Array, other: pa.Array) -> bool:
    def identity(array: pa.Array) -> tuple[object, ...]:
        return array.type, array.offset, len(array), [buffer and buffer.address for buffer in array.buffers()]

    return identity(one) == identity(other)
