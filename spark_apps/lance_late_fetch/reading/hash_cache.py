"""Hashes of heavy values. A data file never changes, so they are kept by its name, beside a run's target.

    cache/hashes/<table>/<data file>/<column and kind of hash>-<block>/part-<checksum>

A block is 65,536 neighbouring rows, so a task's time and memory do not grow with the size of a fragment. A task that
has hashed new rows writes one part in place of those that it has read. Any part may be deleted or damaged.
"""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property, lru_cache

import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata

from lance_late_fetch.arrow.value_hashes import Digests
from lance_late_fetch.errors import LateFetchError
from lance_late_fetch.reading.addresses import NO_ROW, Addresses
from lance_late_fetch.reading.external_blobs import has_external_blob_in
from lance_late_fetch.reading.fetch import ColumnReader, fetch_batches
from lance_late_fetch.reading.source import Table
from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.table import folder_of
from lance_late_fetch.table import layout
from lance_late_fetch.table.fields import field_ids, top_field
from lance_late_fetch.table.fragments import fragment_at, has_random_name
from lance_late_fetch.table.own_files import erasure_number
from lance_late_fetch.table.store import Store

#: Says which table a folder is of, so that maintenance can trim it.
TABLE_NOTE = "table.json"
#: An address without these last bits is the number of its block.
_BLOCK_BITS = 16
_MOST_PARTS = 4
_BLOCKS_AT_ONCE = 32
_MOST_BLOCKS_IN_MEMORY = 256
_MOST_BYTES_IN_MEMORY = 128 << 20


@dataclass(frozen=True, eq=False)
class HashKind:
    """What is computed of each value."""

    #: Everything that the result depends on but the value.
    name: str
    width: int
    #: Gets the column and what is derived from it, by name.
    compute: Callable[[Mapping[str, pa.Array]], Digests]
    #: Expressions of the column that Lance computes as it reads.
    derived: dict[str, str] = field(default_factory=dict)

    @cached_property
    def record(self) -> np.dtype:
        return np.dtype([("offset", "<u2"), ("hash", "u1", (self.width,))])


@dataclass
class _Block:
    """The hashes of one kind that are known of one block."""

    #: None if its hashes cannot be kept.
    folder: str | None
    #: In the order of their offsets.
    records: np.ndarray
    #: The files that have been read or written.
    parts: set[str] = field(default_factory=set)
    is_unsaved: bool = False

    def places_of(self, offsets: Addresses) -> np.ndarray:
        """Returns -1 for an offset that has no hash yet."""
        if not len(self.records):
            return np.full(len(offsets), -1)
        places = np.searchsorted(self.records["offset"], offsets).clip(max=len(self.records) - 1)
        return np.where(self.records["offset"][places] == offsets, places, -1)

    def add(self, records: np.ndarray) -> None:
        """Takes records that are in order."""
        new = records[self.places_of(records["offset"]) < 0]
        self.records = np.insert(self.records, np.searchsorted(self.records["offset"], new["offset"]), new)


class ColumnHashes:
    """Gives the hashes of a column's values by address. It reads a value once for all the kinds that it lacks."""

    def __init__(self, table: Table, column: str, kinds: Sequence[HashKind], kept_in: Store) -> None:
        self._table = table
        self._column = column
        self._kinds = kinds
        self._kept_in = kept_in
        self._reader_for = cache(self._open_reader)
        self._files_of = lru_cache(_MOST_BLOCKS_IN_MEMORY)(self._find_files)
        self._blocks: dict[tuple[int, HashKind], _Block] = {}
        self._may_save = True

    def at(self, addresses: Addresses) -> list[Digests]:
        """Returns the hashes of each kind. NO_ROW has zeros."""
        hashes = {kind: np.zeros((len(addresses), kind.width), np.uint8) for kind in self._kinds}
        rows_by_block = [*_rows_by_block(addresses).items()]
        step = max(1, _BLOCKS_AT_ONCE // len(self._kinds))
        for start in range(0, len(rows_by_block), step):
            self._fill(hashes, addresses, dict(rows_by_block[start : start + step]))
        return [*hashes.values()]

    def save(self) -> None:
        """Keeps the new hashes. It never raises."""
        unsaved = [block for block in self._blocks.values() if block.is_unsaved]
        if not (unsaved and self._may_save):
            return
        self._may_save = False  # a store that refuses is not asked again
        with contextlib.suppress(LateFetchError):
            try:
                _note_table(self._table.store, self._kept_in)
                self._kept_in.each(self._write, unsaved)
                self._may_save = True
            finally:
                self._withdraw_after_a_purge(unsaved)

    def _fill(
        self,
        hashes: Mapping[HashKind, Digests],
        addresses: Addresses,
        rows_by_block: Mapping[int, np.ndarray],
    ) -> None:
        keys = [(number, kind) for number in rows_by_block for kind in self._kinds]
        self._load(keys)
        unknown_rows = []
        lacking = set()
        for number, kind in keys:
            rows = rows_by_block[number]
            block = self._blocks[number, kind]
            places = block.places_of(_offsets_in_block(addresses[rows]))
            is_known = places >= 0
            hashes[kind][rows[is_known]] = block.records["hash"][places[is_known]]
            if not is_known.all():
                unknown_rows.append(rows[~is_known])
                lacking.add(kind)
        if lacking:
            rows = np.concatenate(unknown_rows)
            unknown, inverse = np.unique(addresses[rows], return_inverse=True)
            for kind, computed in self._computed(unknown, frozenset(lacking)).items():
                hashes[kind][rows] = computed[inverse]
                self._remember(kind, unknown, computed)

    def _computed(self, addresses: Addresses, kinds: frozenset[HashKind]) -> dict[HashKind, Digests]:
        pieces: dict[HashKind, list[Digests]] = {kind: [] for kind in kinds}
        for _, (taken,) in fetch_batches([(self._reader_for(kinds), addresses)]):
            for kind in kinds:
                pieces[kind].append(kind.compute(taken))
        return {kind: np.concatenate(pieces[kind]) for kind in kinds}

    def _open_reader(self, kinds: frozenset[HashKind]) -> ColumnReader:
        derived = {name: expression for kind in kinds for name, expression in kind.derived.items()}
        return self._table.reader(self._column, derived)

    def _remember(self, kind: HashKind, addresses: Addresses, hashes: Digests) -> None:
        for number, rows in _rows_by_block(addresses).items():
            block = self._blocks[number, kind]
            if block.folder:
                records = np.empty(len(rows), kind.record)
                records["offset"] = _offsets_in_block(addresses[rows])
                records["hash"] = hashes[rows]
                block.add(records)
                block.is_unsaved = True

    def _load(self, keys: list[tuple[int, HashKind]]) -> None:
        missing = [key for key in keys if key not in self._blocks]
        if not missing:
            return
        size = sum(block.records.nbytes for block in self._blocks.values())
        if len(self._blocks) + len(missing) > _MOST_BLOCKS_IN_MEMORY or size > _MOST_BYTES_IN_MEMORY:
            self.save()
            self._blocks = {key: self._blocks[key] for key in keys if key in self._blocks}
        with self._table.store.access("read"):
            blocks = [
                _Block(self._folder_of(number, kind), np.empty(0, kind.record)) for number, kind in missing
            ]
        self._kept_in.each(self._read, blocks)
        self._blocks.update(zip(missing, blocks, strict=True))

    def _folder_of(self, block: int, kind: HashKind) -> str | None:
        fragment_id, offset = divmod(block << _BLOCK_BITS, 1 << 32)
        files = self._files_of(fragment_id)
        if not files or self._erasure_number is None:
            return None
        # With that number, no part that a purge is about to delete is copied into a new one.
        key = digest([files, str(self._field.type), kind.name, self._erasure_number])
        first_file, _ = files[0]
        return f"{_folder_for(self._table.store)}/{digest(first_file)}/{key}-{offset >> _BLOCK_BITS}"

    def _find_files(self, fragment_id: int) -> list[tuple[str, list[int]]]:
        """Returns the files whose names stand for the column's values in a fragment. None do if those may change."""
        if not has_lasting_files(self._table):
            return []
        dataset = self._table.open()
        fragment = fragment_at(dataset, fragment_id)
        files = _files_with(field_ids(top_field(dataset.lance_schema, self._column)), fragment.metadata)
        if not all(has_random_name(path) for path, _ in files) or fragment.metadata.overlays:
            return []
        if has_external_blob_in(fragment, self._field):
            return []
        return files

    @cached_property
    def _field(self) -> pa.Field:
        return self._table.open().schema.field(self._column)

    @cached_property
    def _erasure_number(self) -> int | None:
        """Stands for the last purge of the cache's table before any value was read. None if that is not known."""
        if self._kept_in.is_same_as(self._table.store):
            return erasure_number(self._table.open())
        try:
            return erasure_number(self._kept_in.open())
        except LateFetchError:
            return None

    def _read(self, block: _Block) -> None:
        # Another task may join the parts between the listing and the reading.
        if block.folder and not self._read_parts(block, block.folder):
            self._read_parts(block, block.folder)
        block.is_unsaved = len(block.parts) > _MOST_PARTS

    def _read_parts(self, block: _Block, folder: str) -> bool:
        """Returns whether it could read them all."""
        try:
            for part in set(self._kept_in.list(folder)) - block.parts:
                content = self._kept_in.read_bytes(part)
                block.parts.add(part)
                if part == _part_for(content, folder):
                    block.add(np.frombuffer(content, block.records.dtype))
        except LateFetchError:
            return False
        return True

    def _write(self, block: _Block) -> None:
        assert block.folder is not None
        content = block.records.tobytes()
        part = _part_for(content, block.folder)
        block.parts.add(part)
        self._kept_in.write_bytes(part, content)
        for replaced in block.parts - {part}:
            self._kept_in.delete(replaced)
        block.parts = {part}
        block.is_unsaved = False

    def _withdraw_after_a_purge(self, blocks: Sequence[_Block]) -> None:
        """A purge that has run meanwhile may have erased the values, and has not seen these parts."""
        with contextlib.suppress(LateFetchError):
            if erasure_number(self._kept_in.open()) == self._erasure_number:
                return
        self._may_save = False
        self._kept_in.each(self._kept_in.delete, [part for block in blocks for part in block.parts])


def has_lasting_files(table: Table) -> bool:
    """A scratch table has new files in each run, and so has one that stands for a source of files."""
    return not (table.is_loaded or table.contents or layout.FOLDER in table.store.uri)


def _folder_for(table: Store) -> str:
    return f"{layout.HASHES}/{digest(folder_of(table.uri))}"


def _note_table(table: Store, kept_in: Store) -> None:
    """Call it before hashes of a table are kept. It never raises."""
    path = f"{_folder_for(table)}/{TABLE_NOTE}"
    note = asdict(table.table)
    if kept_in.read_notes(path) != note:
        with contextlib.suppress(LateFetchError):
            kept_in.write_json(path, note)


def _files_with(ids: set[int], fragment: FragmentMetadata) -> list[tuple[str, list[int]]]:
    """Returns the files that have some fields, each with the numbers of those fields' columns in it."""
    found = []
    for file in fragment.files:
        places = [place for place, field_id in enumerate(file.fields) if field_id in ids]
        if places:
            found.append((file.path, places))
    return found


def _rows_by_block(addresses: Addresses) -> dict[int, np.ndarray]:
    rows = np.flatnonzero(addresses != NO_ROW)
    rows = rows[np.argsort(addresses[rows] >> _BLOCK_BITS, kind="stable")]
    numbers, starts = np.unique(addresses[rows] >> _BLOCK_BITS, return_index=True)
    return dict(zip(numbers.tolist(), np.split(rows, starts[1:]), strict=False))


def _offsets_in_block(addresses: Addresses) -> Addresses:
    return addresses % (1 << _BLOCK_BITS)


def _part_for(content: bytes, folder: str) -> str:
    """The name shows damage, and tasks that know the same rows write the same file."""
    checksum = hashlib.sha256(folder.encode() + content).hexdigest()[:32]
    return f"{folder}/part-{checksum}"
