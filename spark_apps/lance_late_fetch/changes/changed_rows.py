"""Tells whether certain rows have changed between two versions. A compaction is no change."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import lance
import numpy as np
from lance.fragment import FragmentMetadata

from lance_late_fetch.reading.addresses import ADDRESS, OFFSET_MASK, Addresses, addresses_of, live_offsets
from lance_late_fetch.reading.conditions import conditions_in
from lance_late_fetch.reading.partition import Partition, RowsByValue, partition_in
from lance_late_fetch.reading.statistics import Statistics, TableStatistics
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.reads import Selection
from lance_late_fetch.spec.values import PartitionText
from lance_late_fetch.table import lance_errors
from lance_late_fetch.table.effects import Commit, Effect
from lance_late_fetch.table.fragments import fragment_at, state_of
from lance_late_fetch.table.history import History, Mark
from lance_late_fetch.table.store import Store

#: The files that hold a fragment's selected values, and a hash of its selected rows' offsets.
_Contents = tuple[str, bytes]


class SelectedRows:
    """Follows one selection through a table's versions. It reads each state of a fragment at most once."""

    def __init__(
        self, selection: Selection, statistics: TableStatistics, within: RowsByValue | None = None
    ) -> None:
        self._selection, self._statistics, self._within = selection, statistics, within or Partition({})
        self._conditions = [*self._within.conditions, *conditions_in(selection.filters)]
        self._hashes: dict[str, bytes] = {}

    def changed(self, history: History, since: Mark) -> bool | None:
        """Whether the selected rows of the head differ from those of an earlier version. None if nothing tells."""
        if since.version == 0:
            return bool(self.count(history))
        is_same_table = history.has(Pin(history.store.uri, since.version, commit_id=since.commit_id))
        if is_same_table is False:
            return True if since.version <= history.head.version else None
        if history.is_readable(since.version):
            return self._changed_after(history, since.version)
        if is_same_table and all(
            step.effect in (Effect.NONE, Effect.COMPACTED) and step.before >= since.version
            for step in history.all_steps(since.version)
        ):
            return False
        following = next(version for version in history.versions if version > since.version)
        were_added = self._were_added(history, since, following)
        return self._changed_after(history, following) if were_added is False else were_added

    def fragment_ids(self, history: History) -> set[int]:
        """Returns the head's fragments that may have a selected row."""
        fragments = history.fragments(history.head.version)
        return {
            fragment.id for fragment in self._statistics.candidates(history.head, fragments, self._conditions)
        }

    def count(self, history: History) -> int:
        """Returns how many rows the head has selected."""
        return sum(map(len, self._offsets(history.head, history.fragments(history.head.version)).values()))

    def _changed_after(self, history: History, since: int) -> bool | None:
        head = history.head.version
        gone, _ = history.difference(since, head)
        compactions = (
            [step for step in history.all_steps(since) if step.effect is Effect.COMPACTED] if gone else []
        )
        # Other files are no change if the rows are the same from each compaction up to the next.
        ends = [head, *(version for step in compactions for version in (step.after, step.before)), since]
        stretches = [
            self._differ(history, start, end) for end, start in zip(ends[::2], ends[1::2], strict=True)
        ]
        if not compactions or set(stretches) == {False}:
            return stretches[0]
        # A restore may have brought the old files back.
        return self._differ(history, since, head) and (True if True in stretches else None)

    def _were_added(self, history: History, since: Mark, version: int) -> bool | None:
        """For a version that is gone: whether a later one has more of the rows. None unless rows were only added."""
        dataset, after, commit = (
            history.checkout(version),
            history.fragments(version),
            history.commit(version),
        )
        for fragments, compaction in ((after, None), (history.fragments_before(version), commit)):
            if (
                history.files_hash(version, (f for f in fragments if f.id <= since.last_fragment))
                != since.files_hash
            ):
                continue
            compacted = _added_offsets(compaction, since.last_fragment) if compaction else {}
            if compacted is None:
                return None
            later = {f.id: compacted.get(f.files[0].path) for f in after if f.id > since.last_fragment}
            unsure = [f for f in after if f.id in later and (later[f.id] is None or np.any(later[f.id]))]
            return any(
                (is_new := later[number]) is None or is_new[offsets].any()
                for number, offsets in self._offsets(dataset, unsure).items()
            )
        return None

    def _differ(self, history: History, one: int, other: int) -> bool | None:
        if one == other:
            return False
        if not (history.is_readable(one) and history.is_readable(other)):
            return None
        named = {*(self._selection.columns or ()), *self._within.columns}
        earlier, later = (
            {number: what for number, what in history.layout(version).items() if what[0][0] in named}
            for version in (one, other)
        )
        if earlier != later:
            return True
        ids = earlier.keys() if self._selection.columns is not None else None
        gone, new = history.difference(one, other)
        return self._contents(history.checkout(one), gone, ids) != self._contents(
            history.checkout(other), new, ids
        )

    def _contents(
        self,
        dataset: lance.LanceDataset,
        fragments: Sequence[FragmentMetadata],
        field_ids: Iterable[int] | None,
    ) -> set[_Contents]:
        fragments = self._statistics.candidates(dataset, fragments, self._conditions)
        unread = [fragment for fragment in fragments if state_of(fragment) not in self._hashes]
        offsets = self._offsets(dataset, unread)
        for fragment in unread:
            found = offsets.get(fragment.id)
            self._hashes[state_of(fragment)] = (
                b"" if found is None else hashlib.sha256(found.tobytes()).digest()
            )
        contents, ids = set(), None if field_ids is None else set(field_ids)
        for fragment in fragments:
            files = [(f.path, [n for n in f.fields if ids is None or n in ids]) for f in fragment.files]
            if rows := self._hashes[state_of(fragment)]:
                contents.add(
                    (f"{fragment.id} {[file for file in files if file[1]]} {fragment.overlays}", rows)
                )
        return contents

    def _offsets(
        self, dataset: lance.LanceDataset, fragments: Sequence[FragmentMetadata]
    ) -> dict[int, Addresses]:
        """Returns the selected rows of each fragment that has any."""
        if not fragments or not set(self._within.columns) <= set(dataset.schema.names):
            return {}
        opened = [
            fragment_at(dataset, f.id)
            for f in self._statistics.candidates(dataset, fragments, self._conditions)
        ]
        found: defaultdict[int, list[Addresses]] = defaultdict(list)
        try:
            batches = dataset.scanner(
                self._within.columns,
                " AND ".join(self._selection.filters) or None,
                fragments=opened,
                with_row_address=True,
                use_scalar_index=False,
                use_stats=False,
            ).to_batches()
            for batch in batches if opened else ():
                addresses = addresses_of(batch[ADDRESS].filter(self._within.contains(batch)))
                for number in np.unique(addresses >> 32):
                    found[int(number)].append(addresses[addresses >> 32 == number] & OFFSET_MASK)
        except ValueError as error:
            if not lance_errors.is_invalid(error):
                raise
            # The filter does not fit this version's columns, so any row might count.
            return {fragment.fragment_id: live_offsets(fragment) for fragment in opened}
        return {number: np.concatenate(parts) for number, parts in found.items()}


def _added_offsets(compaction: Commit, last_fragment: int) -> dict[str, np.ndarray] | None:
    """Returns for each file that a compaction wrote which of its rows came from a fragment after `last_fragment`."""
    found: dict[str, np.ndarray] = {}
    for old, made in compaction.groups:
        is_new = np.repeat([f.id > last_fragment for f in old], [f.num_rows for f in old])
        ends = np.cumsum([fragment.physical_rows for fragment in made], dtype=np.int64)
        if sum(f.physical_rows for f in made) != len(is_new) or any(
            f.clustering_id is not None for f in made
        ):
            return None  # the rows are not in their old order
        found |= {f.files[0].path: part for f, part in zip(made, np.split(is_new, ends[:-1]), strict=False)}
    return found


def count_in(
    store: Store,
    dataset: lance.LanceDataset,
    partition: Partition,
    fragments: Sequence[FragmentMetadata] | None = None,
) -> int:
    """Returns how many rows of a partition a version has, in some of its fragments or in all."""
    ids = dataset.fragment_ids() if fragments is None else [fragment.id for fragment in fragments]
    return sum(map(len, store.each(partition.offsets_in, [fragment_at(dataset, number) for number in ids])))


def changed_by(history: History, version: int | None, partitions: Iterable[PartitionText]) -> bool:
    """Whether the commit of a version has added rows to any of the partitions, or removed some. In doubt, it has."""
    if version is None or not history.is_readable(version):
        return True
    then, statistics = (
        History(history.store, history.checkout(version), history),
        Statistics().of(history.store),
    )
    for values in partitions:
        partition = partition_in(then.head.schema, values)
        rows = SelectedRows(Selection(tuple(partition.columns)), statistics, partition) if partition else None
        if rows is None or rows.changed(then, Mark(version - 1, None)) is not False:
            return True
    return False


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
