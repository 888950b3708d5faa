"""Which fragments each task of a scan reads, so that Spark gets one bucket in each partition."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import lance
from lance.fragment import FragmentMetadata

from lance_late_fetch.reading.buckets import Buckets, Label
from lance_late_fetch.spec.values import counted
from lance_late_fetch.table.fields import layout_of

#: Each task reads all of these, and keeps the rows of its bucket.
_MOST_MIXED_FRAGMENTS = 16


class TooMixed(Exception):
    """So many rows are in no bucket that a shuffle is cheaper. Its text says so to users."""


@dataclass(frozen=True)
class BucketLayout:
    buckets: Buckets
    #: For each bucket, its fragments' ids in the order in which they are read.
    fragment_ids: tuple[tuple[int, ...], ...]
    #: The fragments that may have rows of any bucket.
    mixed: tuple[int, ...]
    #: Whether each bucket's rows then come sorted by the key.
    is_sorted: bool


class _Labelled(NamedTuple):
    label: Label
    fragment_id: int


def bucket_layout(
    dataset: lance.LanceDataset, buckets: Buckets, fragments: Collection[FragmentMetadata]
) -> BucketLayout:
    key_ids = buckets.field_ids(layout_of(dataset.lance_schema))
    by_bucket: list[list[_Labelled]] = [[] for _ in range(buckets.count)]
    mixed = []
    for fragment in fragments:
        label = buckets.label_of(fragment, key_ids)
        if label is None:
            mixed.append(fragment)
        else:
            by_bucket[label.bucket].append(_Labelled(label, fragment.id))
    _require_few(mixed, fragments, buckets)
    is_sorted = not mixed and all(map(_is_one_run, by_bucket))
    if is_sorted:
        by_bucket = list(map(sorted, by_bucket))
    ids = tuple(tuple(each.fragment_id for each in bucket) for bucket in by_bucket)
    return BucketLayout(buckets, ids, tuple(fragment.id for fragment in mixed), is_sorted)


def _require_few(
    mixed: Collection[FragmentMetadata], fragments: Collection[FragmentMetadata], buckets: Buckets
) -> None:
    """Reading them in each task may at most double the scan."""
    mixed_rows = sum(fragment.num_rows for fragment in mixed)
    all_rows = sum(fragment.num_rows for fragment in fragments)
    if len(mixed) > _MOST_MIXED_FRAGMENTS or mixed_rows * buckets.count > all_rows:
        raise TooMixed(
            f"{counted(mixed_rows, 'row')} in {counted(len(mixed), 'fragment')} were not written into a bucket, or "
            "their key was changed since. Write those rows again, without keep_unchanged"
        )


def _is_one_run(bucket: Sequence[_Labelled]) -> bool:
    runs = {each.label.run for each in bucket}
    places = {each.label.place_in_run for each in bucket}
    return len(runs) <= 1 and None not in runs and len(places) == len(bucket)
