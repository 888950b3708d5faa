"""Keeps a table's buckets through a compaction. Lance would merge neighbours, whatever their buckets."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import lance
from lance.fragment import DataFile, FragmentMetadata

from lance_late_fetch.reading.buckets import Buckets, Label
from lance_late_fetch.table.fields import layout_of
from lance_late_fetch.table.fragments import fragments_of


class BucketKeeper:
    def __init__(self, dataset: lance.LanceDataset) -> None:
        self._buckets = Buckets.of(dataset.schema)
        self._key_ids: list[int] = []
        self._labels: dict[int, Label | None] = {}
        if self._buckets:
            self._key_ids = self._buckets.field_ids(layout_of(dataset.lance_schema))
            for fragment in fragments_of(dataset):
                self._labels[fragment.id] = self._buckets.label_of(fragment, self._key_ids)

    def views(self, clone: lance.LanceDataset) -> Iterator[lance.LanceDataset]:
        """Yields versions of a clone that each have one bucket's fragments, or those that are in none."""
        groups: dict[int | None, set[int]] = defaultdict(set)
        for number, label in self._labels.items():
            groups[label.bucket if label else None].add(number)
        for group in groups.values():
            without_the_others = lance.LanceOperation.Delete([], sorted(self._labels.keys() - group), "true")
            yield lance.LanceDataset.commit(clone, without_the_others, clone.version, detached=True)

    @property
    def has_buckets(self) -> bool:
        return any(self._labels.values())

    def label_of(self, fragment_id: int) -> Label | None:
        return self._labels.get(fragment_id)

    def labels_after(self, old_ids: Sequence[int], new: Sequence[FragmentMetadata]) -> list[Label | None]:
        """Returns a label for each fragment that a compaction has made of others, which it reads in their order."""
        old = list(filter(None, map(self.label_of, old_ids)))
        if len(old) < len(old_ids) or len({label.bucket for label in old}) != 1:
            return [None] * len(new)
        first = old[0]
        stretch = [first._replace(place_in_run=first.place_in_run + at) for at in range(len(old))]
        is_sorted_anew = any(fragment.clustering_id is not None for fragment in new)
        if old == stretch and len(new) <= len(old) and not is_sorted_anew:
            return [*stretch[: len(new)]]
        return [Label(first.bucket)] * len(new)

    def in_name(self, label: Label | None, file: DataFile) -> str:
        if self._buckets is None:
            return ""
        return self._buckets.in_name(label, file, self._key_ids)
