"""Chooses the scans that are read in their buckets, and explains that choice."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from lance_late_fetch.arrow.spark_hash import is_hashable
from lance_late_fetch.catalyst.bind import BuiltScan, Need
from lance_late_fetch.catalyst.partitioning import scans_spared_a_shuffle
from lance_late_fetch.catalyst.rewrite import Rewritten, rewrite
from lance_late_fetch.reading.scan import Form
from lance_late_fetch.reading.source import Source
from lance_late_fetch.spark.sources.scans import PlannedScan
from lance_late_fetch.spark.tasks.task_counters import ScanCounters

_OF_NO_USE = (
    "they would spare no shuffle. That takes a grouping or window by their key, or a join on exactly that key with a "
    "table that is too large to broadcast and has no other buckets"
)


@dataclass(frozen=True)
class Bound:
    """A query with its scans."""

    rewritten: Rewritten
    scans: list[PlannedScan]
    counters: ScanCounters


def bound_with_useful_buckets(
    frame: DataFrame,
    stand_ins: Mapping[int, Source],
    build: Callable[..., PlannedScan],
    rows_of: Source | None,
) -> Bound:
    """A bucket is one task whatever its size. So a scan that gains nothing by its buckets is planned again."""

    def bound(without_buckets: Collection[int]) -> Bound:
        counters = ScanCounters(frame.sparkSession)
        scans: list[PlannedScan] = []

        def build_and_note(need: Need) -> BuiltScan:
            scans.append(build(need, counters, in_buckets=len(scans) not in without_buckets))
            return scans[-1].built

        return Bound(rewrite(frame, stand_ins, build_and_note, rows_of), scans, counters)

    first = bound(())
    declared = {at: scan.built for at, scan in enumerate(first.scans) if scan.built.partitioning}
    if not declared:
        return first
    spared = scans_spared_a_shuffle(first.rewritten.light)
    useless = {at for at, built in declared.items() if built.rdd_id not in spared}
    if not useless:
        return first
    return bound(useless)


def about_buckets(scans: Sequence[PlannedScan]) -> list[str]:
    return list(dict.fromkeys(_about(scan) for scan in scans if scan.need.source.buckets))


def _about(scan: PlannedScan) -> str:
    source = scan.need.source
    partitioning = scan.built.partitioning
    if partitioning is None:
        why = scan.too_mixed or _OF_NO_USE
        return f"No buckets: {source.name} has {source.buckets}, but {why}."
    used = f"Buckets: {source.name} is read in its {source.buckets}, with no shuffle"
    if partitioning.is_sorted:
        return f"{used} and no sort."
    return f"{used}. A bucket is not one sorted run, so Spark sorts it where needed."


def shuffled_by(scans: Sequence[PlannedScan], shuffle_keys: Sequence[Sequence[int]]) -> dict[str, list[str]]:
    """Returns the tables without buckets that Spark shuffles by their own columns, each with the first such key."""
    found: dict[str, list[str]] = {}
    for scan in scans:
        source = scan.need.source
        if source.buckets or source.table.is_loaded or source.table.contents:
            continue
        names = dict(_plain_columns(scan.need))
        for key in shuffle_keys:
            if names.keys() >= set(key):
                found.setdefault(source.name, [names[attribute] for attribute in key])
    return found


def _plain_columns(need: Need) -> Iterator[tuple[int, str]]:
    for wanted, attribute in zip(need.columns, need.keys, strict=True):
        if wanted.column and wanted.form is Form.VALUE and is_hashable(wanted.column.field):
            yield attribute, wanted.column.name
