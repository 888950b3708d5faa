"""Stops an upsert from replacing a stored value by the null that stands for a key that files lack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_late_fetch.arrow.cast import conform
from lance_late_fetch.arrow.paths import FieldPath, field_paths, members_of
from lance_late_fetch.arrow.types import is_list, plain_type
from lance_late_fetch.errors import JobError
from lance_late_fetch.keeping.relations import Batches
from lance_late_fetch.modes.staging import Staging
from lance_late_fetch.reading.addresses import addresses_of
from lance_late_fetch.reading.fetch import fetch_batches
from lance_late_fetch.reading.keys import NEW, OLD, KeyScan
from lance_late_fetch.reading.missing_keys import FilledNull, MissingKey
from lance_late_fetch.reading.source import Table
from lance_late_fetch.spec.modes import Upsert
from lance_late_fetch.table.columns import find_name

#: For one column: the members that lead to a place in it → the key that a null there may stand for.
_Places = dict[FieldPath, MissingKey]


@dataclass(frozen=True)
class WipedValues:
    """The upsert's check. Like a column that the result lacks, a key that all rows lack counts for "fail" too."""

    staging: Staging
    filled: Sequence[FilledNull]

    @classmethod
    def of(cls, mode: Upsert, staging: Staging, made: Sequence[str]) -> "WipedValues":
        """`made` has the columns that the job's transform makes."""
        query = staging.job.query
        if mode.missing_columns == "null" or query.sources.keys() == query.pins.keys():
            return cls(staging, [])
        filled = staging.filled_nulls(only_everywhere=mode.missing_columns == "fail")
        return cls(staging, [*filled, *_after_the_transform(staging, filled, made)])

    def refuse(self, new: KeyScan, old: KeyScan) -> None:
        """Raises if a staged row has such a null where the row that it replaces has a value."""
        if not (self.filled and new.fragment_ids and old.fragment_ids):
            return
        places = _places(self.filled, new.table.open().schema, old.table.open().schema)
        if not places:
            return
        answers = self.staging.merge(new, old, partial(_first_wiped, new.table, old.table, places))
        for path, key in filter(None, answers):
            raise JobError(
                f"{'All' if key.is_everywhere else 'Some'} rows in the files lack {'.'.join(key.path)!r}, so the "
                f"upsert could wipe stored values of {'.'.join(path)!r} in {self.staging.target.uri}. Give every "
                "row that key, leave the column out of the query, or take its old values from the target, by "
                'target_as. To write the nulls, set missing_columns to "null".'
            )


def _after_the_transform(
    staging: Staging, filled: Sequence[FilledNull], made: Sequence[str]
) -> list[FilledNull]:
    """Any column that a transform makes may come from any that it gets."""
    if staging.transform is None:
        return []
    read = {field.name for field in staging.transform.inputs}
    keys = [each.key for each in filled if each.column in read]
    return [FilledNull(column, None, key) for column in made for key in keys[:1]]


def _places(filled: Sequence[FilledNull], staged: pa.Schema, stored: pa.Schema) -> dict[str, _Places]:
    """Returns the places to look at, by the target's columns."""
    places: dict[str, _Places] = {}
    for each in filled:
        column = find_name(each.column, staged.names)
        if column is None or column not in stored.names:
            continue
        paths = [each.members or ()]
        if each.members is None:
            paths += field_paths(members_of(stored.field(column).type))
        for path in paths:
            places.setdefault(column, {}).setdefault(path, each.key)
    return places


def _first_wiped(
    new: Table, old: Table, places: dict[str, _Places], pairs: Batches
) -> tuple[FieldPath, MissingKey] | None:
    """A task. It returns one place where a value would be wiped, with its missing key."""
    readers = {column: (new.reader(column), old.reader(column)) for column in places}
    wiped = None
    for batch in pairs:
        matched = batch.filter(batch[OLD].is_valid())
        if wiped or not len(matched):
            continue
        for column, (new_reader, old_reader) in readers.items():
            requests = [(new_reader, addresses_of(matched[NEW])), (old_reader, addresses_of(matched[OLD]))]
            for _, (new_values, old_values) in fetch_batches(requests):
                for path, key in places[column].items():
                    if _is_wiped(new_values[column], old_values[column], path):
                        wiped = ((column, *path), key)
    return wiped


def _is_wiped(new: pa.Array, old: pa.Array, path: FieldPath) -> bool:
    """The items of two lists cannot be paired, so a row loses a value if it has fewer than before."""
    has_null = _count(new, path, pa.Array.is_null) > 0
    has_fewer = _count(new, path, pa.Array.is_valid) < _count(old, path, pa.Array.is_valid)
    return bool((has_null & has_fewer).any())


def _count(array: pa.Array, path: FieldPath, test: Callable[[pa.Array], pa.Array]) -> NDArray[np.int64]:
    """Counts for each row the values at a path that pass a test. Below a null, there are none."""
    if not path:
        return np.asarray(test(array)).astype(np.int64)
    array = conform(array, plain_type(array.type))
    kind = array.type
    counts = np.zeros(len(array), np.int64)
    if pa.types.is_struct(kind) and path[0] in kind.names:
        counts = _count(array.field(path[0]), path[1:], test)
    elif pa.types.is_map(kind):
        counts = _sums(array, _count(array.values.field(1), path, test))
    elif is_list(kind):
        lists = conform(array, pa.large_list(kind.value_type))
        counts = _sums(lists, _count(lists.values, path, test))
    return np.asarray(counts * np.asarray(array.is_valid()))


def _sums(lists: pa.Array, by_item: NDArray[np.int64]) -> NDArray[np.int64]:
    running = np.append(0, np.cumsum(by_item))
    return np.asarray(np.diff(running[np.asarray(lists.offsets)]))
