"""Plans the removal of a partition's rows from a version of the target."""

from collections.abc import Sequence
from dataclasses import dataclass

import lance
from lance.fragment import FragmentMetadata

from lance_late_fetch.reading.partition import Partition
from lance_late_fetch.table.fragments import state_of
from lance_late_fetch.table.store import Store

#: A fragment's state → how many rows to remove from it, and what is left of it if anything is.
Planned = dict[str, tuple[int, FragmentMetadata | None]]


@dataclass(frozen=True)
class Removal:
    removed_ids: list[int]
    updated: list[FragmentMetadata]
    rows: int


class Remover:
    """Remembers what it has found, so that after a conflict it reads only the fragments that changed."""

    def __init__(self, store: Store, partition: Partition) -> None:
        self._store, self._partition = store, partition
        self.planned: Planned = {}

    def plan(self, fragments: Sequence[lance.LanceFragment]) -> Removal:
        if not self._partition.values:
            rows = sum(fragment.physical_rows - fragment.num_deletions for fragment in fragments)
            return Removal([fragment.fragment_id for fragment in fragments], [], rows)
        by_state = {state_of(fragment.metadata): fragment for fragment in fragments}
        unread = [state for state in by_state if state not in self.planned]
        found = self._store.each(self._plan_fragment, [by_state[state] for state in unread])
        self.planned.update(zip(unread, found, strict=True))
        plans = [(fragment.fragment_id, *self.planned[state]) for state, fragment in by_state.items()]
        return Removal(
            [number for number, rows, rest in plans if rows and rest is None],
            [rest for _, _, rest in plans if rest is not None],
            sum(rows for _, rows, _ in plans),
        )

    def plan_share(self, shares: int, share: int) -> Planned:
        """Searches one share of the head's fragments. Executors do this for a large table."""
        with self._store.access("read"):
            self.plan([f for f in self._store.head().get_fragments() if f.fragment_id % shares == share])
        return self.planned

    def _plan_fragment(self, fragment: lance.LanceFragment) -> tuple[int, FragmentMetadata | None]:
        offsets = self._partition.offsets_in(fragment)
        is_mixed = 0 < len(offsets) < fragment.physical_rows - fragment.num_deletions
        return len(offsets), fragment.delete_rows(offsets.tolist()) if is_mixed else None
