"""Compares two bags of rows by their hashes.

result   a a b c        only in the result: a b    to fetch and write
target   a   c d        only in the target: d      to remove
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from lance_late_fetch.keeping.pieces import Piece, pieces_of, read_pieces
from lance_late_fetch.keeping.relations import Batches, Light, Relation, Relations, numbers
from lance_late_fetch.keeping.row_hashes import HashedColumn, RowHasher, halves, with_columns
from lance_late_fetch.reading.addresses import ADDRESS, addresses_of
from lance_late_fetch.reading.assemble import Lookup, Output
from lance_late_fetch.reading.partition import RowsByValue
from lance_late_fetch.reading.scan import Form, ScanColumn
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.removal import Planned, plan_addresses

_HASH = numbers("hash_high", "hash_low")
#: `old` is a row's address in the target. A row that must go in any case has a null hash.
_OLD_ROWS = numbers("hash_high", "hash_low", "old")
_LIGHT_ROW_BYTES = 64
#: The rows of one hash are numbered, the result's first. Each of the result's then cancels one of the target's.
_DIFFERENCE = """
    SELECT * FROM (
        SELECT *, row_number() OVER alike AS place, count(old) OVER all_alike AS olds, count(*) OVER all_alike AS total
        FROM {both}
        WINDOW alike AS (PARTITION BY hash_high, hash_low ORDER BY old NULLS FIRST),
               all_alike AS (PARTITION BY hash_high, hash_low ORDER BY old NULLS FIRST
                             ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
    ) AS numbered
    WHERE place <= total - 2 * olds OR place > 2 * (total - olds)
"""


@dataclass(frozen=True)
class OldRows:
    """The rows of the target that a run would replace."""

    source: Source
    scope: RowsByValue
    #: The fragments that may have one.
    fragment_ids: Sequence[int]


def compare(
    relations: Relations, result: Light, old: OldRows, destination: Destination, compared: Sequence[str]
) -> tuple[Light, Planned]:
    """Returns the result's rows that the target lacks, and the plan to remove the target's that the result lacks."""
    cache = destination.store
    pairs = [_both_sides(name, result, old.source, destination) for name in compared]
    new_columns = [new for new, _ in pairs]
    old_columns = [stored for _, stored in pairs]
    if destination.growths:  # the run compares again once the columns have their new types
        old_columns = []

    hashed = relations.extended(result.rows, partial(_hash_new, new_columns, cache), _HASH)
    both = relations.united(hashed, _old_rows(relations, old, old_columns, cache))
    difference = relations.remembered(relations.sql(_DIFFERENCE, both=both))
    gone = relations.sql("SELECT old FROM {difference} WHERE old IS NOT NULL", difference=difference)
    planned: Planned = {}
    for share in relations.by_fragment(
        gone, partial(plan_addresses, old.source.table), "Compare with the target"
    ):
        planned |= share
    new = relations.sql("SELECT * FROM {difference} WHERE old IS NULL", difference=difference)
    return replace(result, rows=new), planned


def _both_sides(
    name: str, result: Light, target: Source, destination: Destination
) -> tuple[HashedColumn, HashedColumn]:
    """Returns how one of the target's columns is hashed in the result, and in the target."""
    field = destination.schema.field(name).with_nullable(True)
    filler = destination.filled_by[destination.schema.names.index(name)]
    new = next((output for output in result.outputs if output.field.name == filler), Output(field))
    stored = target.columns.get(name)
    if stored is None or field in destination.additions:
        old = Output(field)
    elif stored.by_address or ScanColumn(Form.VALUE, stored).is_read_by_address:
        old = Output(field, lookups=(Lookup(target.table, name, ADDRESS),))
    else:
        old = Output(field, carried=name)
    is_open = filler in destination.open_columns
    is_digested = bool(new.lookups or old.lookups or is_open)
    return HashedColumn(new, field.type, is_digested, is_open), HashedColumn(old, field.type, is_digested)


def _hash_new(columns: Sequence[HashedColumn], cache: Store, batches: Batches) -> Iterator[pa.RecordBatch]:
    hasher = RowHasher(columns, cache)
    for batch in hasher.over(batches):
        yield with_columns(batch, _HASH, halves(hasher.hashes(batch)))


def _old_rows(relations: Relations, old: OldRows, columns: Sequence[HashedColumn], cache: Store) -> Relation:
    table = old.source.table
    stored = [old.source.columns.get(column.output.field.name) for column in columns]
    row_bytes = _LIGHT_ROW_BYTES + sum(column.width for column in stored if column)
    pieces = pieces_of(table, old.fragment_ids, row_bytes)
    size = row_bytes * sum(piece.rows for piece in pieces)
    return relations.scanned(partial(_hash_old, table, old.scope, columns, cache), pieces, size, _OLD_ROWS)


def _hash_old(
    table: Table, scope: RowsByValue, columns: Sequence[HashedColumn], cache: Store, pieces: Sequence[Piece]
) -> Iterator[pa.RecordBatch]:
    hasher = RowHasher(columns, cache)
    carried = [column.output.carried for column in columns if column.output.carried]
    scanned = sorted({*carried, *scope.columns, *(table.hidden.columns if table.hidden else ())})
    in_scope = (batch.filter(scope.contains(batch)) for batch in read_pieces(table, pieces, scanned))
    for batch in hasher.over(in_scope):
        hashes = [pa.nulls(batch.num_rows, pa.int64())] * len(_HASH)
        if columns:
            is_listed = table.hidden.among(batch, batch.num_rows) if table.hidden else None
            hashes = halves(hasher.hashes(batch), is_listed)
        yield pa.record_batch([*hashes, addresses_of(batch[ADDRESS])], schema=_OLD_ROWS)
