"""Finding a partition's rows in a version of the target, and telling whether they have changed."""

from dataclasses import dataclass
from itertools import pairwise

import lance
from lance.fragment import FragmentMetadata

from lance_late_fetch.spec.job import digest
from lance_late_fetch.table import history
from lance_late_fetch.table.parallel import read_each
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.partition import Partition

#: A fragment, as it was read → the rows to remove from it, and what is left of it if anything.
Planned = dict[str, tuple[int, FragmentMetadata | None]]


@dataclass(frozen=True)
class Removal:
    removed_ids: list[int]
    updated: list[FragmentMetadata]
    rows: int


class Remover:
    """Plans the removal of a partition. After a conflict, it reads only the fragments that changed."""

    def __init__(self, destination: Destination, planned: Planned | None = None) -> None:
        self._location, self._partition = destination.location, destination.partition
        self.planned = dict(planned or {})

    def plan(self, fragments: list[lance.LanceFragment]) -> Removal:
        plans = read_each(self._location, self._plan_fragment, fragments)
        return Removal(
            [
                f.fragment_id
                for f, (rows, rest) in zip(fragments, plans, strict=True)
                if rows and rest is None
            ],
            [rest for _, rest in plans if rest is not None],
            sum(rows for rows, _ in plans),
        )

    def _plan_fragment(self, fragment: lance.LanceFragment) -> tuple[int, FragmentMetadata | None]:
        live = fragment.physical_rows - fragment.num_deletions
        if not self._partition.values:
            return live, None
        state = digest(fragment.metadata.to_json())
        if state not in self.planned:
            offsets = self._partition.offsets_in(fragment)
            mixed = 0 < len(offsets) < live
            self.planned[state] = len(offsets), fragment.delete_rows(offsets.tolist()) if mixed else None
        return self.planned[state]


def changed_since(pinned: lance.LanceDataset, head: lance.LanceDataset, partition: Partition) -> bool:
    """Whether anything but a compaction has touched the partition's rows. In doubt, it has."""
    seen: dict[str, tuple[str, bytes]] = {}

    def state(dataset: lance.LanceDataset) -> set[tuple[str, bytes]]:
        if not set(partition.values) <= set(dataset.schema.names):
            return set()
        found = set()
        for fragment in dataset.get_fragments():
            key = str(fragment.metadata.to_json())
            if key not in seen:
                files = [(f.path, f.fields) for f in fragment.data_files()], fragment.metadata.overlays
                seen[key] = str(files), partition.offsets_in(fragment).tobytes()
            found.add(seen[key])
        return {(files, offsets) for files, offsets in found if offsets}

    if state(pinned) == state(head):
        return False
    numbers = range(pinned.version, head.version + 1)
    if not set(numbers) <= set(history.versions(head)):
        return True
    for before, after in pairwise(map(head.checkout_version, numbers)):
        if not history.is_compaction(after.read_transaction(after.version)) and state(before) != state(after):
            return True
    return False
