"""The worker's side of a scan: the columns that a plan needs, in the types that Spark has."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property, partial

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lance_late_fetch.arrow.cast import conform
from lance_late_fetch.arrow.types import fixed_width, is_nanosecond, is_text, plain_type, spark_type
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.addresses import ADDRESS, addresses_of, within
from lance_late_fetch.reading.bucket_layout import BucketLayout
from lance_late_fetch.reading.fetch import fetch_batches
from lance_late_fetch.reading.hash_cache import has_lasting_files
from lance_late_fetch.reading.kept_measures import KeptMeasures, Measure
from lance_late_fetch.reading.row_files import RowFiles
from lance_late_fetch.reading.source import Column, Table
from lance_late_fetch.spec.values import size_text
from lance_late_fetch.table.fragments import fragment_at
from lance_late_fetch.table.store import Store

_BYTES_PER_BATCH_IN_SPARK = 8 << 20
_BATCH_ROWS = 16_384
#: Lance decodes this many values of unknown size at once. It limits the harm of one that the survey has missed.
_DECODED_ROWS = 512
_FRAGMENTS_AHEAD = 16


class Form(Enum):
    """What a scan makes of a column. All but the first spare Spark the column itself."""

    VALUE = "value"
    ADDRESS = "address"
    IS_NULL = "is null"
    CHARACTERS = "length"
    BYTES = "octet_length"
    MD5 = "md5"
    SHA256 = "sha256"
    #: A nanosecond value is its microseconds, rounded down, and the nanoseconds that remain.
    MICROS = "microseconds"
    NANOS = "nanoseconds"
    #: About the file that a row was loaded from. Like ADDRESS, these belong to no column.
    FILE_NAME = "input_file_name()"
    FILE_START = "input_file_block_start()"
    FILE_LENGTH = "input_file_block_length()"


_FORM_TYPES = {
    Form.ADDRESS: pa.int64(),
    Form.IS_NULL: pa.bool_(),
    Form.CHARACTERS: pa.int32(),
    Form.BYTES: pa.int32(),
    Form.MD5: pa.string(),
    Form.SHA256: pa.string(),
    Form.NANOS: pa.int32(),
    Form.FILE_NAME: pa.string(),
    Form.FILE_START: pa.int64(),
    Form.FILE_LENGTH: pa.int64(),
}
_DIGESTS = {Form.MD5: "md5(`{}`)", Form.SHA256: "encode(sha256(`{}`), 'hex')"}
#: The forms that the cache of hashes keeps, with their bytes there.
_KEPT_BYTES = {Form.MD5: 16, Form.SHA256: 32, Form.CHARACTERS: 4, Form.BYTES: 4}
#: Arrays by a column's name and a form's.
_Measured = Mapping[tuple[str, str], pa.Array]


@dataclass(frozen=True)
class ScanColumn:
    form: Form
    column: Column | None = None

    @property
    def is_heavy_value(self) -> bool:
        return self.column is not None and self.column.is_heavy and self.form is Form.VALUE

    @property
    def is_read_by_address(self) -> bool:
        """Whether to avoid Lance's scanner, which bounds no bytes and merges dictionaries until they overflow."""
        column = self.column
        return column is not None and (
            column.is_heavy
            or column.is_uneven
            or self.form in _DIGESTS
            or pa.types.is_dictionary(column.field.type)
        )

    @property
    def type(self) -> pa.DataType:
        """A column that Spark has no type for shows as binary. Reading it is refused."""
        if self.column is None or self.form in _FORM_TYPES:
            return _FORM_TYPES[self.form]
        kind = spark_type(self.column.field.type)
        if kind is None:
            return pa.binary()
        return kind


@dataclass
class Tally:
    #: The rows that have passed the filter, and those of them whose keys were taken down.
    matched: int = 0
    hidden: int = 0


@dataclass(frozen=True)
class Scan:
    table: Table
    columns: tuple[ScanColumn, ...]
    filter: str | None
    limit: int | None
    tasks: int
    #: A fragment with more physical rows than this is read in several pieces.
    piece_rows: int
    #: The bytes of one row that Spark has the memory for.
    largest_row: int
    #: None uses no index at all. An index that an old release of Lance has damaged hides rows.
    ignored_indexes: tuple[str, ...] | None = None
    #: The only fragments that may pass the filter, if that is known.
    fragment_ids: tuple[int, ...] | None = None
    #: The table beside which the digests and lengths of heavy values are kept.
    hashes_in: Store | None = None
    #: If set, each task reads the bucket with its number.
    layout: BucketLayout | None = None

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(f"c{index}", column.type) for index, column in enumerate(self.columns)])

    def read(self, task: int, tally: Tally) -> Iterator[pa.RecordBatch]:
        scan = self
        if self.table.follows_takedowns:
            scan = replace(self, table=self.table.without_listed_rows())
        with self.table.store.access("read"):
            kept = scan._kept_measures()
            try:
                yield from scan._read(task, tally, kept)
            finally:
                for measures in kept.values():
                    measures.save()

    def _read(self, task: int, tally: Tally, kept: Mapping[str, KeptMeasures]) -> Iterator[pa.RecordBatch]:
        heavy = {c.column.name for c in self.columns if c.column and c.is_read_by_address}
        light = sorted({c.column.name for c in self.columns if c.column} - heavy)
        readers = [
            self.table.reader(name, _derived(name, self._forms_of(name)))
            for name in sorted(heavy - kept.keys())
        ]
        left = self.limit
        for batch in self._visible_batches(task, light, tally):
            batch = batch.slice(0, left)
            measured = _measured(kept, batch)
            if readers:
                addresses = addresses_of(batch[ADDRESS])
                for part, taken in fetch_batches([(reader, addresses) for reader in readers]):
                    values = {name: array for arrays in taken for name, array in arrays.items()}
                    in_part = {key: array[part] for key, array in measured.items()}
                    yield from self._portions(self._shape(batch[part], values, in_part))
            else:
                yield from self._portions(self._shape(batch, {}, measured))
            if left is not None and not (left := left - batch.num_rows):
                return

    def _kept_measures(self) -> dict[str, KeptMeasures]:
        """Returns those of each heavy column whose values the scan needs for nothing else."""
        if self.hashes_in is None or not has_lasting_files(self.table):
            return {}
        kept = {}
        for name, column in {c.column.name: c.column for c in self.columns if c.column}.items():
            forms = self._forms_of(name) - {Form.IS_NULL}
            if column.is_heavy and forms and forms <= _KEPT_BYTES.keys():
                measures = [_measure(form, column) for form in forms]
                kept[name] = KeptMeasures(self.table, name, measures, self.hashes_in)
        return kept

    def _portions(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """Splits a batch that is too large for Spark, where each task of an executor holds one in the same JVM."""
        if batch.nbytes <= _BYTES_PER_BATCH_IN_SPARK:
            yield batch
        elif batch.num_rows > 1:
            yield from self._portions(batch[: batch.num_rows // 2])
            yield from self._portions(batch[batch.num_rows // 2 :])
        elif batch.nbytes <= self.largest_row:
            yield batch
        else:
            column = max(zip(batch.columns, self.columns, strict=True), key=lambda pair: pair[0].nbytes)[
                1
            ].column
            raise JobError(
                f"The query needs a value of {column and column.label} in Spark, but at {size_text(batch.nbytes)} "
                f"it is over the {size_text(self.largest_row)} that Spark has the memory for. Raise "
                "spark.executor.memory (spark.driver.memory for a local Spark) in proportion. Passing it through, "
                "its length, md5 and sha2 (256) need no such memory."
            )

    def _forms_of(self, name: str) -> set[Form]:
        return {c.form for c in self.columns if c.column and c.column.name == name}

    def _visible_batches(self, task: int, columns: list[str], tally: Tally) -> Iterator[pa.RecordBatch]:
        hidden = self.table.hidden
        within = self.table.within
        tested = [name for rows in (hidden, within) if rows for name in rows.columns]
        for batch in self._light_batches(task, sorted({*columns, *tested})):
            if within:
                batch = batch.filter(within.contains(batch))
            tally.matched += batch.num_rows
            if hidden:
                is_hidden = hidden.among(batch, batch.num_rows)
                tally.hidden += int(is_hidden.sum())
                batch = batch.select([*columns, ADDRESS]).filter(~is_hidden)
            if batch.num_rows:
                yield batch

    def _light_batches(self, task: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        if self.layout:
            batches = self._batches_of_bucket(self.layout, task, columns)
        else:
            batches = (batch for each in self._scanners(task, columns) for batch in each.to_batches())
        if self.table.added is not None:  # a compacted fragment has old rows too
            bounds = np.array(self.table.added, np.int64)
            batches = (batch.filter(within(bounds, addresses_of(batch[ADDRESS]))) for batch in batches)
        return _joined(batch for batch in batches if batch.num_rows)

    def _batches_of_bucket(
        self, layout: BucketLayout, bucket: int, columns: list[str]
    ) -> Iterator[pa.RecordBatch]:
        dataset = self.table.open()
        scanner = self._scanner(sorted({*columns, *layout.buckets.names}))
        own = [fragment_at(dataset, number) for number in layout.fragment_ids[bucket]]
        if layout.is_sorted:
            for fragment in own:  # an index would give the rows in its own order
                yield from scanner(
                    fragments=[fragment], scan_in_order=True, use_scalar_index=False
                ).to_batches()
        elif own:
            yield from scanner(fragments=own, fragment_readahead=_FRAGMENTS_AHEAD).to_batches()
        if layout.mixed:
            mixed = [fragment_at(dataset, number) for number in layout.mixed]
            for batch in scanner(fragments=mixed).to_batches():
                yield batch.filter(layout.buckets.of_rows(batch) == bucket)

    def _scanner(self, columns: list[str]) -> Callable[..., lance.LanceScanner]:
        dataset = self.table.open()
        varies = any(fixed_width(dataset.schema.field(name).type) is None for name in columns)
        return partial(
            dataset.scanner,
            columns=columns,
            filter=self.filter,
            with_row_address=True,
            batch_size=_DECODED_ROWS if varies else _BATCH_ROWS,
            batch_readahead=2,
            use_scalar_index=self.ignored_indexes is not None,
            ignored_scalar_indices=self.ignored_indexes or None,
            use_stats=False,
        )

    def _scanners(self, task: int, columns: list[str]) -> Iterator[lance.LanceScanner]:
        dataset = self.table.open()
        scanner = self._scanner(columns)
        whole = []
        for fragment_id, number, count in self._pieces(task):
            fragment = fragment_at(dataset, fragment_id)
            if count == 1:
                whole.append(fragment)
                continue
            matches = scanner(fragments=[fragment], columns=[]).count_rows()
            start = matches * number // count
            stop = matches * (number + 1) // count
            if stop > start:
                yield scanner(fragments=[fragment], offset=start, limit=stop - start)
        if whole:
            keeps_every_row = self.table.added is None and not (self.table.hidden or self.table.within)
            limit = self.limit if keeps_every_row else None
            yield scanner(fragments=whole, limit=limit, fragment_readahead=_FRAGMENTS_AHEAD)

    def _pieces(self, task: int) -> Iterator[tuple[int, int, int]]:
        """Yields a task's pieces: the fragment's id, the piece's number in it, and how many pieces it has."""
        ids, rows = self.table.fragment_rows()
        if self.fragment_ids is not None:
            wanted = np.isin(ids, self.fragment_ids)
            ids = ids[wanted]
            rows = rows[wanted]
        counts = -(-rows // self.piece_rows)
        ends = np.cumsum(counts)
        # Pieces are dealt out in turn, so that the few fragments that a filter keeps spread over the tasks.
        pieces = np.arange(task, counts.sum(), self.tasks)
        for piece, index in zip(pieces, np.searchsorted(ends, pieces, side="right"), strict=True):
            count = int(counts[index])
            yield int(ids[index]), int(piece - ends[index]) + count, count

    def _shape(
        self, light: pa.RecordBatch, heavy: dict[str, pa.Array], measured: _Measured
    ) -> pa.RecordBatch:
        values = {**dict(zip(light.schema.names, light.columns, strict=True)), **heavy}
        arrays = []
        for wanted in self.columns:
            if wanted.column is None:
                arrays.append(self._about_rows(wanted.form, light[ADDRESS]))
            elif (wanted.column.name, wanted.form.value) in measured:
                arrays.append(measured[wanted.column.name, wanted.form.value])
            else:
                arrays.append(_in_form(wanted.form, wanted.column, values))
        return pa.record_batch(arrays, schema=self.schema)

    def _about_rows(self, form: Form, addresses: pa.Array) -> pa.Array:
        if form is Form.FILE_NAME:
            return self._row_files.uris_at(addresses_of(addresses))
        if form is Form.FILE_LENGTH:
            return self._row_files.sizes_at(addresses_of(addresses))
        if form is Form.FILE_START:  # a file is one block
            return pa.repeat(pa.scalar(0, pa.int64()), len(addresses))
        return addresses.cast(pa.int64())

    @cached_property
    def _row_files(self) -> RowFiles:
        return RowFiles(self.table.store, self.table.open())


def _joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joins small batches, because each one has a fixed cost in Spark and in a fetch."""
    pending = []
    rows = 0
    size = 0
    for batch in batches:
        pending.append(batch)
        rows = rows + batch.num_rows
        size = size + batch.get_total_buffer_size()
        if rows >= _BATCH_ROWS or size >= _BYTES_PER_BATCH_IN_SPARK // 2:
            yield pa.concat_batches(pending) if len(pending) > 1 else batch
            pending = []
            rows = 0
            size = 0
    if rows:
        yield pa.concat_batches(pending)


def _measure(form: Form, column: Column) -> Measure:
    compute = partial(_in_form, form, column)
    return Measure(form.value, _FORM_TYPES[form], _KEPT_BYTES[form], compute, _derived(column.name, [form]))


def _measured(kept: Mapping[str, KeptMeasures], batch: pa.RecordBatch) -> _Measured:
    measured: dict[tuple[str, str], pa.Array] = {}
    for column, measures in kept.items():
        arrays, is_null = measures.at(addresses_of(batch[ADDRESS]))
        measured |= {(column, form): array for form, array in arrays.items()}
        measured[column, Form.IS_NULL.value] = is_null
    return measured


def _in_form(form: Form, column: Column, values: Mapping[str, pa.Array]) -> pa.Array:
    if form in _DIGESTS:
        return values[_digest_name(column.name, form)].cast(pa.string())
    return _for_spark(values[column.name], ScanColumn(form, column), column)


def _derived(column: str, forms: Iterable[Form]) -> dict[str, str]:
    """Returns the expressions by which Lance computes the digests among some forms."""
    return {_digest_name(column, form): _DIGESTS[form].format(column) for form in forms if form in _DIGESTS}


def _digest_name(column: str, form: Form) -> str:
    return f"{column} {form.value}"


def _for_spark(array: pa.Array, wanted: ScanColumn, column: Column) -> pa.Array:
    if wanted.form is Form.IS_NULL:
        return array.is_null()
    if wanted.form in (Form.CHARACTERS, Form.BYTES):
        array = conform(array, plain_type(array.type))
        by_character = wanted.form is Form.CHARACTERS and is_text(array.type)
        return (pc.utf8_length if by_character else pc.binary_length)(array).cast(pa.int32())
    if wanted.form is Form.NANOS and not is_nanosecond(array.type):  # in a union with one that is
        return pa.repeat(pa.scalar(0, wanted.type), len(array))
    if wanted.form in (Form.MICROS, Form.NANOS) and is_nanosecond(array.type):
        micros, nanos = np.divmod(array.cast(pa.int64()).fill_null(0).to_numpy(), 1000)
        nulls = array.is_null().to_numpy(zero_copy_only=False)
        return pa.array(micros if wanted.form is Form.MICROS else nanos, mask=nulls).cast(wanted.type)
    try:
        return conform(array, wanted.type)
    except pa.ArrowInvalid as error:
        way_out = "Pass the column through, or test it for null."
        if is_nanosecond(array.type):
            way_out = (
                "Pass the column through, compare it or sort by it; or round it on purpose, with date_trunc."
            )
        raise JobError(
            f"The query computes on {column.label} ({column.field.type}), which has a value that Spark's "
            f"{wanted.type} cannot hold exactly: {error}. {way_out}"
        ) from None
