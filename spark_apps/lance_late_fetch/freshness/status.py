"""What a table holds, partition by partition."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import lance
import pyarrow as pa

from lance_late_fetch.commit.receipt_log import Outcome, ReceiptLog
from lance_late_fetch.errors import JobError, TransientError, choices
from lance_late_fetch.freshness.check import Freshness, Published
from lance_late_fetch.freshness.failed_tries import failed_tries
from lance_late_fetch.reading.conditions import from_comparable
from lance_late_fetch.reading.listings import FilesHash
from lance_late_fetch.reading.partition import Partitions, distinct_rows, partition_type
from lance_late_fetch.reading.source import files_of
from lance_late_fetch.reading.statistics import FEWEST_FILES, TableStatistics
from lance_late_fetch.spec.files import files_from_json
from lance_late_fetch.spec.scope import PartitionScope, covers
from lance_late_fetch.spec.status import PartitionStatus, RecentRun, Run, State, TableStatus
from lance_late_fetch.spec.values import MOST_PARTITIONS, PartitionText, day_of, in_order_of_values
from lance_late_fetch.table.columns import find_name
from lance_late_fetch.table.history import History

T = TypeVar("T")
#: A partition's columns and values, in order → its rows.
Counts = Mapping[tuple[tuple[str, str | None], ...], int]

_MOST_LISTED = 10 * MOST_PARTITIONS
_RECENT_RUNS = 10
_LONGEST_GAP_DAYS = 2 * 366


def table_status(
    freshness: Freshness, columns: Sequence[str], files_hash: FilesHash, deadline: float = math.inf
) -> TableStatus:
    """Raises if `time.monotonic` passes the deadline."""
    history = freshness.log.history
    assert history is not None
    head, store, as_of = history.head, history.store, datetime.now(UTC).isoformat()
    with store.access("read"):
        names = sorted(_column(history, name) for name in columns)
        named = freshness.publishers(names).partitions() if names else []
        checked = {
            PartitionScope(each).tag: (each, freshness.check(each)) for each in _until(deadline, named)
        }
        rows = _rows_by_receipts(head, [published for _, published in checked.values() if published])
        if rows is None:
            rows = (
                _rows_by_partition(history, names, freshness.statistics.of(store), deadline) if names else {}
            )
        for partition in _until(deadline, map(dict, rows)):
            if (tag := PartitionScope(partition).tag) not in checked:
                checked[tag] = partition, freshness.check(partition)
        listed = {
            tag: _status(partition, count, published, files_hash)
            for tag, (partition, published) in checked.items()
            if (count := rows.get(tuple(sorted(partition.items())), 0)) or published
        }
        for partition, run in failed_tries(freshness.log) if names else ():
            known = listed.get(tag := PartitionScope(partition).tag) or PartitionStatus(
                partition, 0, State.MISSING
            )
            if sorted(partition) == names and (known.version or 0) <= (run.version or 0):
                listed[tag] = replace(known, failed=run)
        recent = _recent_runs(freshness.log)
    ordered = in_order_of_values(each.partition for each in listed.values())
    partitions = _with_gaps([listed[PartitionScope(partition).tag] for partition in ordered])
    size = files_of("", head.get_fragments()).bytes
    return TableStatus(
        store.uri, head.version, head.count_rows(), size, as_of, names, partitions, store.table.name, recent
    )


def _until(deadline: float, items: Iterable[T]) -> Iterator[T]:
    for item in items:
        if time.monotonic() > deadline:
            raise TransientError(
                "Its partitions take too long to look through. Use `airflow-lance status --page`."
            )
        yield item


def _recent_runs(log: ReceiptLog) -> list[RecentRun]:
    settled = map(log.settle, itertools.islice(log.newest_first(lambda _: True), _RECENT_RUNS))
    receipts = [each.receipt for each in settled if each.outcome is Outcome.COMMITTED]
    return [
        RecentRun(
            r.run,
            r.try_number,
            r.target_version,
            r.started_at,
            r.subject,
            r.rows_added,
            r.rows_removed,
            r.total_rows,
        )
        for r in sorted(receipts, key=lambda receipt: -(receipt.target_version or 0))
    ]


def _column(history: History, name: str) -> str:
    names = history.head.schema.names
    if (found := find_name(name, names)) is None:
        raise JobError(f"{history.store.uri} has no column {name!r}. {choices(name, names)}")
    return found


def _rows_by_receipts(head: lance.LanceDataset, published: Sequence[Published]) -> Counts | None:
    """Returns None unless the table has just the rows that these runs have written."""
    counts = {}
    for each in published:
        if (
            each.is_edited
            or not each.is_proven
            or (rows := each.entry.receipt.rows_of(each.partition)) is None
        ):
            return None
        counts[tuple(sorted(each.partition.items()))] = rows
    return counts if sum(counts.values()) == head.count_rows() else None


def _rows_by_partition(
    history: History, columns: list[str], statistics: TableStatistics, deadline: float
) -> Counts:
    """Reads only the files that are not known to hold one partition."""
    head, counts = history.head, Counter[tuple[tuple[str, str | None], ...]]()
    schema = pa.schema((name, partition_type(head.schema.field(name))) for name in columns)
    fragments, mixed = head.get_fragments(), []
    described = [fragment.metadata for fragment in fragments]
    has_ranges = len(fragments) >= FEWEST_FILES
    ranges = [
        statistics.ranges(head, described, n) if has_ranges else [None] * len(fragments) for n in columns
    ]
    for fragment, *known in zip(fragments, *ranges, strict=True):
        values = [
            from_comparable(each[0], kind)
            for each, kind in zip(known, schema.types, strict=True)
            if each and each[0] == each[1] and not each[2]
        ]
        if len(values) < len(columns):
            mixed.append(fragment)
        else:
            (partition,) = Partitions(pa.table(values, schema=schema)).texts
            counts[tuple(partition.items())] += fragment.count_rows()
    for batch in _until(deadline, head.scanner(columns, fragments=mixed).to_batches() if mixed else ()):
        keys, rows = distinct_rows(batch, schema)
        for partition, count in zip(Partitions(keys).texts, rows, strict=True):
            counts[tuple(partition.items())] += count
        if len(counts) > _MOST_LISTED:
            raise JobError(
                f"{history.store.uri} has over {_MOST_LISTED:,} values of {columns}. Name other columns."
            )
    return +counts


def _status(
    partition: PartitionText, rows: int, published: Published | None, files_hash: FilesHash
) -> PartitionStatus:
    if published is None:
        return PartitionStatus(partition, rows, State.UNRECORDED)
    if not covers(
        published.entry.scope, PartitionScope(partition)
    ):  # its runs have divided the table otherwise
        return PartitionStatus(partition, rows, State.UNCHECKED)
    files = {
        name: source for name, source in published.entry.receipt.sources.items() if "files_hash" in source
    }
    for name, source in files.items():
        now = files_hash(name, files_from_json(source))
        published = replace(
            published, inputs=published.inputs | {name: None if now is None else now != source["files_hash"]}
        )
    state = {True: State.OUT_OF_DATE, False: State.UP_TO_DATE, None: State.UNCHECKED}[
        published.is_out_of_date
    ]
    receipt = published.entry.receipt
    return PartitionStatus(
        partition,
        rows,
        State.EDITED if published.is_edited and state is not State.OUT_OF_DATE else state,
        receipt.target_version,
        receipt.started_at,
        receipt.author,
        receipt.sources,
        [name for name, has_changed in published.inputs.items() if has_changed],
        Run(receipt.run, receipt.try_number, receipt.target_version),
    )


def _with_gaps(listed: list[PartitionStatus]) -> list[PartitionStatus]:
    """Adds the days that are missing between two others. A very long gap comes of a stray date, and is left out."""
    days = sorted(day for each in listed if (day := day_of(each.partition)))
    if not days:
        return listed
    (column,) = listed[0].partition
    gaps = [
        PartitionStatus({column: str(day + timedelta(count))}, 0, State.MISSING)
        for day, following in itertools.pairwise(days)
        if (following - day).days <= _LONGEST_GAP_DAYS
        for count in range(1, (following - day).days)
    ]
    return sorted([*listed, *gaps], key=lambda each: each.partition[column] or "")
