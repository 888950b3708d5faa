"""Turns a transform into a join: each row of the query gets the addresses of its input's results.

the query's rows, with their inputs' hashes ─┐
results in the target, if they are intact   ─┼─ join ─ the inputs without a result are computed and saved
saved results, and inputs that gave no row  ─┘         ─ and then joined too
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np
import pyarrow as pa

from lance_late_fetch.arrow.value_hashes import as_binary
from lance_late_fetch.calling.results import NOTE_TYPE, ResultFormat, checks_of, hashed, notes_in
from lance_late_fetch.keeping.pieces import Piece, pieces_of, read_pieces
from lance_late_fetch.keeping.relations import Batches, Light, Relation, Relations, numbers
from lance_late_fetch.keeping.row_hashes import HashedColumn, RowHasher, halves, with_columns
from lance_late_fetch.reading.addresses import ADDRESS, addresses_of
from lance_late_fetch.reading.assemble import Assembler, Lookup, Output
from lance_late_fetch.reading.source import Table
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.withholding import Withholding

#: The columns that the join adds: where a row's result is.
AT_TARGET, AT_SAVED = "at_target", "at_saved"

_INPUT = numbers("input_high", "input_low")
_NOTES = pa.schema(
    [
        *_INPUT,
        *numbers("origin", "output_id", "number", "total", "fragment", "address"),
        pa.field("note", pa.binary()),
    ]
)
_IS_INTACT = pa.schema([("is_intact", pa.bool_())])
_NOTE_ROW_BYTES = 200
_SAME_INPUT = "r.input_high = x.input_high AND r.input_low = x.input_low"
_KNOWN_COLUMNS = "input_high, input_low, origin, output_id, total, number"

_WANTED = f"""
    SELECT /*+ MERGE(x) */ r.* FROM {{notes}} AS r
    JOIN (SELECT DISTINCT input_high, input_low FROM {{rows}}) AS x ON {_SAME_INPUT}
"""
#: One whole output for each input. A success beats a failure, and the target's rows beat saved ones.
_BEST = f"""
    WITH once AS (SELECT {_KNOWN_COLUMNS}, min(address) AS address FROM {{notes}} GROUP BY {_KNOWN_COLUMNS}),
    counted AS (
        SELECT *, count(*) OVER (PARTITION BY input_high, input_low, origin, output_id, total) AS found FROM once
    ),
    ranked AS (
        SELECT *, dense_rank() OVER (
            PARTITION BY input_high, input_low ORDER BY total < 0, origin, output_id, total
        ) AS choice
        FROM counted WHERE found = greatest(total, 1)
    )
    SELECT * FROM ranked WHERE choice = 1
"""
_MISSING = f"""
    SELECT * FROM (
        SELECT /*+ MERGE(x) */ r.*,
            row_number() OVER (PARTITION BY r.input_high, r.input_low ORDER BY r.input_low) AS nth
        FROM {{rows}} AS r LEFT JOIN (SELECT * FROM {{best}} WHERE number = 0 AND total >= 0) AS x ON {_SAME_INPUT}
        WHERE r.input_high IS NOT NULL AND x.input_high IS NULL
    ) AS missing WHERE nth = 1
"""
_JOINED = f"""
    SELECT /*+ MERGE(x) */ r.*, x.total AS result_total, x.number AS result_number,
        CASE WHEN x.origin = 0 THEN x.address END AS {AT_TARGET},
        CASE WHEN x.origin = 1 THEN x.address END AS {AT_SAVED}
    FROM {{rows}} AS r LEFT JOIN {{best}} AS x ON {_SAME_INPUT}
"""
_UNFILLED = f"""
    SELECT /*+ MERGE(x) */ r.* FROM {{rows}} AS r
    LEFT JOIN {{intact}} AS x ON r.row = x.address AND {_SAME_INPUT} WHERE x.address IS NULL
"""
_UNUSED = f"""
    SELECT /*+ MERGE(x) */ DISTINCT r.fragment FROM {{notes}} AS r
    LEFT JOIN (SELECT DISTINCT input_high, input_low FROM {{rows}}) AS x ON {_SAME_INPUT} WHERE x.input_high IS NULL
"""


class Origin(IntEnum):
    TARGET = 0
    SAVED = 1
    WITHOUT_ROWS = 2


@dataclass(frozen=True)
class InTarget:
    """Results that are rows of the target."""

    table: Table
    note_column: str
    #: The made columns, as lookups through AT_TARGET.
    lookups: Sequence[Lookup]
    row_bytes: float


class Join:
    def __init__(self, relations: Relations, result_format: ResultFormat, cache: Store) -> None:
        self._relations = relations
        self._format = result_format
        self._cache = cache

    def with_input_hashes(self, light: Light, withholding: Withholding | None) -> Relation:
        """A row whose key was taken down gets a null hash, and so no result."""
        outputs = {output.field.name: output for output in light.outputs}
        columns = [hashed(outputs[field.name]) for field in self._format.inputs]
        task = partial(_hash_inputs, columns, self._format, self._cache, withholding, light.outputs)
        return self._relations.remembered(self._relations.extended(light.rows, task, _INPUT))

    def notes(self, table: Table, origin: Origin, column: str = "note") -> Relation:
        pieces = pieces_of(table)
        size = _NOTE_ROW_BYTES * sum(piece.rows for piece in pieces)
        return self._relations.scanned(partial(_read_notes, table, origin, column), pieces, size, _NOTES)

    def intact(self, target: InTarget, rows: Relation) -> Relation:
        """Returns the notes of the target's rows that some of these rows want, and that nobody has edited."""
        relations = self._relations
        wanted = relations.sql(
            _WANTED, notes=self.notes(target.table, Origin.TARGET, target.note_column), rows=rows
        )
        lookups = [Lookup(each.table, each.column, "address") for each in target.lookups]
        columns = [
            self._format.hashed_as_stored(Output(f, lookups=(each,)))
            for f, each in zip(self._format.made, lookups, strict=True)
        ]
        placed, _ = relations.placed(wanted, {"address": target.row_bytes})
        checked = relations.extended(placed, partial(_check, columns, self._cache), _IS_INTACT)
        return relations.remembered(relations.sql("SELECT * FROM {checked} WHERE is_intact", checked=checked))

    def unfilled(self, rows: Relation, intact: Relation) -> Relation:
        """For adding columns: returns the rows that do not have their result yet."""
        return self._relations.remembered(self._relations.sql(_UNFILLED, rows=rows, intact=intact))

    def missing(self, rows: Relation, notes: Sequence[Relation]) -> Relation:
        """Returns one row for each input that has no result."""
        return self._relations.remembered(self._relations.sql(_MISSING, rows=rows, best=self._best(notes)))

    def joined(self, rows: Relation, notes: Sequence[Relation]) -> Relation:
        return self._relations.remembered(self._relations.sql(_JOINED, rows=rows, best=self._best(notes)))

    def unused_fragments(self, saved: Relation, rows: Relation) -> set[int]:
        """Returns the saved fragments that have a result for an input which is not among the rows'."""
        unused = self._relations.sql(_UNUSED, notes=saved, rows=rows)
        return {number for (number,) in self._relations.few_rows(unused, "Find the saved results to delete")}

    def _best(self, notes: Sequence[Relation]) -> Relation:
        return self._relations.sql(_BEST, notes=self._relations.united(*notes))


def _hash_inputs(
    columns: Sequence[HashedColumn],
    result_format: ResultFormat,
    cache: Store,
    withholding: Withholding | None,
    outputs: Sequence[Output],
    batches: Batches,
) -> Iterator[pa.RecordBatch]:
    hasher = RowHasher(columns, cache)
    keys = Assembler(
        each for each in outputs if withholding and each.field.name in withholding.result_columns
    )
    for batch in hasher.over(batches):
        is_listed = None
        if withholding:
            is_listed = np.concatenate([withholding.among(rows) for rows in keys.assemble([batch])])
        yield with_columns(
            batch, _INPUT, halves(hasher.hashes(batch, result_format.salt(batch.num_rows)), is_listed)
        )


def _read_notes(
    table: Table, origin: Origin, column: str, pieces: Sequence[Piece]
) -> Iterator[pa.RecordBatch]:
    for batch in read_pieces(table, pieces, [column]):
        batch = batch.filter(batch[column].is_valid())
        notes = notes_in(batch[column])
        addresses = addresses_of(batch[ADDRESS])
        if origin is Origin.TARGET:  # a failed row has a note too
            addresses = addresses[notes["total"] > 0]
            notes = notes[notes["total"] > 0]
        figures = [
            np.full(len(notes), int(origin)),
            notes["output"],
            notes["number"],
            notes["total"],
            addresses >> 32,
            addresses,
        ]
        arrays = [
            *halves(notes["input"]),
            *(pa.array(np.array(each, np.int64)) for each in figures),
            as_binary(notes).cast(pa.binary()),
        ]
        if len(notes):
            yield pa.record_batch(arrays, schema=_NOTES)


def _check(columns: Sequence[HashedColumn], cache: Store, batches: Batches) -> Iterator[pa.RecordBatch]:
    hasher = RowHasher(columns, cache)
    for batch in hasher.over(batches):
        notes = notes_in(batch["note"].cast(NOTE_TYPE))
        is_intact = (checks_of(notes, hasher.hashes(batch)) == notes["check"]).all(axis=1)
        yield with_columns(batch, _IS_INTACT, [pa.array(is_intact)])
