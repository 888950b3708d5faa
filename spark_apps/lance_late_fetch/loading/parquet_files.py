"""Reads Parquet with Arrow, so that each column keeps its type."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from lance_late_fetch.arrow.cast import conform_column
from lance_late_fetch.arrow.types import walk
from lance_late_fetch.errors import JobError
from lance_late_fetch.table.plain_files import PlainFiles

_BATCH_BYTES = 16 << 20
_MOST_BATCH_ROWS = 8192


@dataclass(frozen=True)
class ParquetFiles:
    files: PlainFiles

    def survey(self, uris: Sequence[str], known: pa.Schema | None = None) -> pa.Schema:
        """Returns the columns of all the files."""
        known = known or pa.schema([])
        for uri in uris:
            with self._opened(uri) as file:
                known = _united(known, _schema_of(file))
        return known

    def schema(self, surveys: Sequence[tuple[Sequence[str], pa.Schema]]) -> tuple[pa.Schema, None]:
        schema = pa.schema([])
        for uris, surveyed in surveys:
            try:
                schema = _united(schema, surveyed)
            except pa.ArrowException:
                schema = self.survey(uris, schema)  # which names the file
        return schema, None

    def batches(self, uri: str, schema: pa.Schema, shape: None) -> Iterator[pa.RecordBatch]:
        with self._opened(uri) as file:
            for given in file.schema_arrow:
                if _decimals(given) > _decimals(schema.field(given.name)):
                    raise JobError(
                        f"Column {given.name!r} has decimals, which another file's floats would round."
                    )
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                rows = min(_MOST_BATCH_ROWS, _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1))
                for batch in file.iter_batches(max(rows, 1), [number]):
                    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                    arrays = [conform_column(columns.get(f.name, pa.nulls(len(batch))), f) for f in schema]
                    yield pa.record_batch(arrays, schema=schema)

    @contextlib.contextmanager
    def _opened(self, uri: str) -> Iterator[pq.ParquetFile]:
        with self.files.on_this_machine(uri) as path:
            try:
                # In nanoseconds, Spark's timestamps would overflow outside the years 1677 to 2262.
                with pq.ParquetFile(path, coerce_int96_timestamp_unit="us", buffer_size=1 << 20) as file:
                    yield file
            except (pa.ArrowException, OSError, JobError) as error:
                raise JobError(
                    f"Cannot read {uri} as Parquet, together with the other files: {error}"
                ) from None


def _schema_of(file: pq.ParquetFile) -> pa.Schema:
    instants = {column.path for column in file.schema if column.physical_type == "INT96"}
    return pa.schema(
        pa.field(field.name, pa.timestamp("us", "UTC") if field.name in instants else _decoded(field.type))
        for field in file.schema_arrow
    )


def _decoded(kind: pa.DataType) -> pa.DataType:
    """Each file has a dictionary of its own, and together they may not fit its index."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.string() if kind == pa.string_view() else pa.binary() if kind == pa.binary_view() else kind


def _decimals(field: pa.Field) -> int:
    return sum(pa.types.is_decimal(each.type) for each in walk(field))


def _united(one: pa.Schema, other: pa.Schema) -> pa.Schema:
    return pa.unify_schemas([one, other], promote_options="permissive")
