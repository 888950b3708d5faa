"""Tells whether certain rows have changed between two versions. A compaction is no change. In doubt, they have."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import lance
import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata

from lance_late_fetch.reading.addresses import ADDRESS, OFFSET_MASK, addresses_of
from lance_late_fetch.reading.partition import Partition
from lance_late_fetch.table.effects import Effect
from lance_late_fetch.table.fields import field_ids, layout_of
from lance_late_fetch.table.fragments import fragment_at, state_of
from lance_late_fetch.table.history import History

#: The files that hold a fragment's selected values, and a hash of its selected rows' offsets.
_Contents = tuple[str, bytes]


@dataclass(frozen=True)
class Selection:
    """Some rows and columns of a table. The defaults select everything."""

    #: None is every column, also those that are added later.
    columns: tuple[str, ...] | None = None
    #: A filter in Lance's SQL. Its columns must be among `columns`.
    filter: str | None = None
    partition: Mapping[str, pa.Scalar] = field(default_factory=dict, hash=False)


class SelectedRows:
    """Follows one selection through a table's versions. It reads each state of a fragment at most once."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._offsets: dict[str, bytes] = {}

    def changed(self, history: History, since: int) -> bool:
        """Whether the selected rows of the head differ from those of an earlier version."""
        head = history.head.version
        if not history.is_readable(since):
            return any(
                s.effect not in (Effect.NONE, Effect.COMPACTED) or s.before < since
                for s in history.steps(since)
            )
        if not self._differ(history, since, head):
            return False
        # The files differ. That is no change if they are the same from each compaction up to the next.
        end = head
        for step in history.steps(since):
            if step.effect is Effect.COMPACTED:
                if self._differ(history, step.after, end):
                    return True
                end = step.before
        return self._differ(history, since, end)

    def fragment_ids(self, history: History) -> set[int]:
        """Returns the head's fragments that have a selected row."""
        fragments = history.fragments(history.head.version)
        return {
            f.id
            for f, offsets in zip(fragments, self._offsets_in(history.head, fragments), strict=True)
            if offsets
        }

    def _differ(self, history: History, one: int, other: int) -> bool:
        if one == other:
            return False
        if not (history.is_readable(one) and history.is_readable(other)):
            return True
        datasets = history.checkout(one), history.checkout(other)
        if self._layout(datasets[0]) != self._layout(datasets[1]):
            return True
        earlier, later = ({state_of(f): f for f in history.fragments(version)} for version in (one, other))
        return self._contents(
            datasets[0], [earlier[state] for state in earlier.keys() - later.keys()]
        ) != self._contents(datasets[1], [later[state] for state in later.keys() - earlier.keys()])

    def _layout(self, dataset: lance.LanceDataset) -> object:
        named = {*(self._selection.columns or ()), *self._selection.partition}
        return {
            number: what for number, what in layout_of(dataset.lance_schema).items() if what[0][0] in named
        }

    def _contents(self, dataset: lance.LanceDataset, fragments: Sequence[FragmentMetadata]) -> set[_Contents]:
        columns = self._selection.columns
        wanted = [f for f in dataset.lance_schema.fields() if columns is None or f.name() in columns]
        ids = set[int]().union(*map(field_ids, wanted))
        contents = set()
        for fragment, offsets in zip(fragments, self._offsets_in(dataset, fragments), strict=True):
            files = [
                (f.path, sorted(ids.intersection(f.fields)))
                for f in fragment.files
                if not ids.isdisjoint(f.fields)
            ]
            if offsets:
                contents.add((f"{fragment.id} {files} {fragment.overlays}", offsets))
        return contents

    def _offsets_in(self, dataset: lance.LanceDataset, fragments: Sequence[FragmentMetadata]) -> list[bytes]:
        selection, states = self._selection, list(map(state_of, fragments))
        unread = {
            f.id: state for f, state in zip(fragments, states, strict=True) if state not in self._offsets
        }
        found: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        if unread and set(selection.partition) <= set(dataset.schema.names):
            scanner = dataset.scanner(
                list(selection.partition),
                selection.filter,
                fragments=[fragment_at(dataset, number) for number in unread],
                with_row_address=True,
                use_scalar_index=False,
                use_stats=False,
            )
            for batch in scanner.to_batches():
                addresses = addresses_of(
                    batch[ADDRESS].filter(Partition(selection.partition).contains(batch))
                )
                for number in np.unique(addresses >> 32):
                    found[int(number)].append(addresses[addresses >> 32 == number] & OFFSET_MASK)
        for number, state in unread.items():
            offsets = b"".join(part.tobytes() for part in found[number])
            self._offsets[state] = hashlib.sha256(offsets).digest() if offsets else b""
        return [self._offsets[state] for state in states]


def any_row_changed(history: History, since: int) -> bool:
    """Whether a row was added, removed or given another value. It reads no data file."""
    for step in history.steps(since):
        if step.effect in (Effect.NONE, Effect.COMPACTED):
            continue
        before = max(step.before, since)
        if step.effect is Effect.RESTORED and step.before >= since:
            continue  # its rows are those of the version that it names, where the steps go on
        if not (history.is_readable(before) and history.is_readable(step.after)):
            return True
        if list(map(state_of, history.fragments(before))) != list(
            map(state_of, history.fragments(step.after))
        ):
            return True
    return False


def moved_from(history: History, since: int) -> frozenset[int] | None:
    """Returns the fragments from which rows may have moved to others since a version. None means any.

    It tells a row that was deleted from one that lives on at another address.
    """
    moved: set[int] = set()
    for step in history.steps(since):
        if step.effect in (Effect.OVERWRITTEN, Effect.RESTORED, Effect.UNKNOWN) or not history.is_readable(
            step.after
        ):
            return None
        moved |= step.commit.moved_from if step.commit else set()
    return frozenset(moved)
