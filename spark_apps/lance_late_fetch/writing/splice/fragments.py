"""Writes fragments in two passes: Lance writes the other columns, and then the spliced ones are filled in."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from lance.fragment import DataFile, FragmentMetadata

from lance_late_fetch.reading.addresses import Addresses
from lance_late_fetch.reading.assemble import Rows
from lance_late_fetch.table import layout
from lance_late_fetch.table.fields import Layout, layout_of
from lance_late_fetch.table.own_files import workshop
from lance_late_fetch.writing.bucket_labels import Labeller
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.fragments import give_ids, write_as_named
from lance_late_fetch.writing.splice.file import SplicedColumn, splice_file
from lance_late_fetch.writing.splice.outcome import Spliced

Arrange = Callable[[Destination, Rows], Iterator[pa.RecordBatch]]


def write_spliced(
    batches: Iterator[Rows],
    destination: Destination,
    arrange: Arrange,
    ids: Layout,
    outcomes: Mapping[str, Spliced],
    on_progress: Callable[[int], None],
    labeller: Labeller,
) -> tuple[list[FragmentMetadata], Iterator[Rows]]:
    """Returns the fragments, with the field ids `ids`, and the batches that are still to be written.

    Splicing stops at the first batch in which a transform has changed a spliced column.
    """
    target = destination.store
    first_pass = _FirstPass(destination)
    rows_done = 0

    def report(rows_in_file: int) -> None:
        on_progress(rows_done + rows_in_file)

    # No store lets a file be appended to, so it is finished in the workshop.
    with workshop(target, target.open()) as shop:
        with_nulls = replace(destination, schema=first_pass.schema())
        arranged = (batch for rows in first_pass.with_nulls(batches) for batch in arrange(with_nulls, rows))
        fragments, written_schema = write_as_named(arranged, with_nulls, shop.store)
        written = layout_of(written_schema)
        columns = first_pass.columns()
        for fragment in fragments:
            (file,) = fragment.files
            path = Path(shop.store.uri, layout.data_file(file.path))
            rows = slice(rows_done, rows_done + fragment.physical_rows)
            with target.access("write to"):
                splice_file(
                    path,
                    file,
                    destination.schema,
                    _columns_in(file, written, columns, rows),
                    outcomes,
                    report,
                )
                label = labeller.label(file, written)
                give_ids(file, written, ids)
                file.file_size_bytes = path.stat().st_size
                shop.deliver(file, label)
            rows_done += fragment.physical_rows
    return fragments, itertools.chain(first_pass.left_over, batches)


class _FirstPass:
    """Puts nulls in place of the spliced values, and notes where those values lie in their source."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        #: The result's name for each spliced column → the target's field.
        self._fields = {
            name: destination.schema.field(destination.filled_by.index(name)) for name in destination.spliced
        }
        self._addresses: dict[str, list[Addresses]] = {name: [] for name in self._fields}
        #: The batch at which it has stopped, if any.
        self.left_over: list[Rows] = []

    def schema(self) -> pa.Schema:
        spliced = {field.name for field in self._fields.values()}
        return pa.schema(
            pa.field(field.name, pa.null()) if field.name in spliced else field
            for field in self._destination.schema
        )

    def with_nulls(self, batches: Iterator[Rows]) -> Iterator[Rows]:
        for rows in batches:
            if not self._fields.keys() <= rows.origins.keys():
                self.left_over.append(rows)
                return
            for name in self._fields:
                self._addresses[name].append(rows.origins[name])
            nulls = dict.fromkeys(self._fields, pa.nulls(rows.count))
            yield replace(rows, columns=rows.columns | nulls)

    def columns(self) -> list[SplicedColumn]:
        """Returns the spliced columns, with the addresses of all the rows so far."""
        columns = []
        for name, field in self._fields.items():
            addresses = np.concatenate([np.empty(0, np.int64), *self._addresses[name]])
            columns.append(SplicedColumn(field, self._destination.spliced[name], addresses))
        return columns


def _columns_in(
    file: DataFile, written: Layout, columns: list[SplicedColumn], rows: slice
) -> dict[int, SplicedColumn]:
    """Returns one file's share of each column, under the column's number in that file."""
    numbers = {
        written[field].path: number for field, number in zip(file.fields, file.column_indices, strict=True)
    }
    shares = {}
    for column in columns:
        path = (column.field.name,)
        shares[numbers[path]] = column._replace(addresses=column.addresses[rows])
    return shares
