"""What a table holds, partition by partition."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

import lance
import pyarrow as pa

from lance_late_fetch.changes.selected_rows import Answer
from lance_late_fetch.commit.receipt_log import Outcome, ReceiptLog
from lance_late_fetch.errors import JobError, TransientError, choices
from lance_late_fetch.freshness.check import Current, Freshness, Published
from lance_late_fetch.freshness.failed_tries import FailedTry, failed_tries
from lance_late_fetch.reading.conditions import from_comparable
from lance_late_fetch.reading.listings import FilesHash
from lance_late_fetch.reading.partition import Partitions, distinct_rows, partition_type
from lance_late_fetch.reading.source import files_of
from lance_late_fetch.reading.statistics import FEWEST_FILES, TableStatistics
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.status import PartitionStatus, RecentRun, Run, State, TableStatus
from lance_late_fetch.spec.timeline import timeline_of
from lance_late_fetch.spec.values import MOST_PARTITIONS, PartitionText, in_order_of_values
from lance_late_fetch.table.columns import find_name
from lance_late_fetch.table.fragments import fragments_of
from lance_late_fetch.table.history import History
from lance_late_fetch.table.store import Store

T = TypeVar("T")
#: A partition's columns and values, in order.
_Key = tuple[tuple[str, str | None], ...]
#: Returns the tables further up that are out of date in rows which a partition has read.
StaleAbove = Callable[[Published], list[str]]
_Describe = Callable[[PartitionText, int, Published | None], PartitionStatus]
_MOST_LISTED = 10 * MOST_PARTITIONS
_RECENT_RUNS = 10


def table_status(
    freshness: Freshness,
    columns: Sequence[str],
    current: Current,
    files_hash: FilesHash,
    deadline: float = math.inf,
    stale_above: StaleAbove = lambda _: [],
) -> TableStatus:
    """Raises if `time.monotonic` passes the deadline."""
    history = freshness.log.history
    assert history is not None
    as_of = datetime.now(UTC).isoformat()
    compared_with = {}

    def noting_version(name: str, read: Pin) -> History | None:
        source = current(name, read)
        if source:
            compared_with[read.uri] = source.head.version
        return source

    with history.store.access("read"):
        names = sorted(_column(history, name) for name in columns)
        describe = partial(_status, history.store.table.name, files_hash, stale_above)
        listed = {}
        all_rows = None
        if names:
            listed = _partitions(freshness, names, noting_version, describe, deadline)
            _mark_failures(listed, names, freshness.log)
        elif freshness.named() and (published := freshness.check({}, noting_version)):
            whole = {_key({}): describe({}, history.head.count_rows(), published)}
            _mark_failures(whole, names, freshness.log)
            (all_rows,) = whole.values()
        recent = _recent_runs(freshness.log)
    return TableStatus(
        uri=history.store.uri,
        version=history.head.version,
        rows=history.head.count_rows(),
        bytes=files_of("", history.head.get_fragments()).bytes,
        as_of=as_of,
        columns=names,
        partitions=_with_gaps(listed),
        name=history.store.table.name,
        recent_runs=recent,
        all_rows=all_rows,
        compared_with=compared_with,
    )


def glance(store: Store) -> TableStatus:
    """Returns what the latest manifest alone tells of a table."""
    as_of = datetime.now(UTC).isoformat()
    head = store.head()
    with store.access("read"):
        size = files_of("", head.get_fragments()).bytes
        return TableStatus(
            store.uri, head.version, head.count_rows(), size, as_of, [], [], store.table.name, []
        )


def _key(partition: PartitionText) -> _Key:
    return tuple(sorted(partition.items()))


def _partitions(
    freshness: Freshness, columns: list[str], current: Current, describe: _Describe, deadline: float
) -> dict[_Key, PartitionStatus]:
    """Returns those that have rows or a run."""
    history = freshness.log.history
    assert history is not None
    named = freshness.publishers(columns).partitions()
    checked = {_key(partition): freshness.check(partition, current) for partition in until(deadline, named)}
    rows = _rows_by_receipts(history.head, list(filter(None, checked.values())))
    if rows is None:
        rows = _rows_by_partition(history, columns, freshness.statistics.of(history.store), deadline)
    for key in until(deadline, rows.keys() - checked.keys()):
        checked[key] = freshness.check(dict(key), current)
    return {
        key: describe(dict(key), rows.get(key, 0), published)
        for key, published in until(deadline, checked.items())
        if published or rows.get(key)
    }


def _mark_failures(listed: dict[_Key, PartitionStatus], columns: list[str], log: ReceiptLog) -> None:
    for failed in failed_tries(log):
        if sorted(failed.partition) == columns:
            _mark(listed, failed)


def _mark(listed: dict[_Key, PartitionStatus], failed: FailedTry) -> None:
    """Marks the partitions that no run has published since a try has failed."""

    def waiting(partition: PartitionText) -> PartitionStatus | None:
        known = listed.get(_key(partition)) or PartitionStatus(partition, 0, State.MISSING)
        if (known.version or 0) > (failed.run.version or 0):
            return None
        return known

    stop = waiting(failed.partition)
    if stop:
        listed[_key(stop.partition)] = replace(stop, failed=failed.run)
    for each in filter(None, map(waiting, failed.not_reached)):
        if stop:
            listed[_key(each.partition)] = replace(each, not_reached_by=failed.run)
        else:  # another run has got past the failure, so only what is still missing is of note
            listed[_key(each.partition)] = each


def until(deadline: float, items: Iterable[T]) -> Iterator[T]:
    """Yields the items, but raises once `time.monotonic` has passed the deadline."""
    for item in items:
        if time.monotonic() > deadline:
            raise TransientError(
                "Its partitions take too long to look through. Ask for its status on its own."
            )
        yield item


def _recent_runs(log: ReceiptLog) -> list[RecentRun]:
    settled = map(log.settle, itertools.islice(log.newest_first(lambda _: True), _RECENT_RUNS))
    receipts = [each.receipt for each in settled if each.outcome is Outcome.COMMITTED]
    receipts.sort(key=lambda receipt: receipt.target_version or 0, reverse=True)
    return list(map(_recent_run, receipts))


def _recent_run(receipt: Receipt) -> RecentRun:
    return RecentRun(
        run=receipt.run,
        try_number=receipt.try_number,
        version=receipt.target_version,
        started_at=receipt.started_at,
        subject=receipt.subject,
        rows_added=receipt.rows_added,
        rows_removed=receipt.rows_removed,
        total_rows=receipt.total_rows,
        sources=receipt.sources,
    )


def _column(history: History, name: str) -> str:
    names = history.head.schema.names
    found = find_name(name, names)
    if found is None:
        raise JobError(f"{history.store.uri} has no column {name!r}. {choices(name, names)}")
    return found


def _rows_by_receipts(head: lance.LanceDataset, published: Sequence[Published]) -> Mapping[_Key, int] | None:
    """Returns None unless the table has just the rows that these runs have written."""
    counts = {}
    for each in published:
        rows = each.publication.rows_of(each.partition)
        if each.is_edited or not each.is_proven or rows is None:
            return None
        counts[_key(each.partition)] = rows
    if sum(counts.values()) != head.count_rows():
        return None
    return counts


def _rows_by_partition(
    history: History, columns: list[str], statistics: TableStatistics, deadline: float
) -> Mapping[_Key, int]:
    """Reads only the files that are not known to hold one partition."""
    head = history.head
    counts: Counter[_Key] = Counter()
    schema = pa.schema((name, partition_type(head.schema.field(name))) for name in columns)
    fragments = head.get_fragments()
    mixed = []
    for fragment, partition in zip(fragments, _only_partitions(head, schema, statistics), strict=True):
        if partition is None:
            mixed.append(fragment)
        else:
            counts[_key(partition)] += fragment.count_rows()
    for batch in until(deadline, head.scanner(columns, fragments=mixed).to_batches() if mixed else ()):
        keys, rows = distinct_rows(batch, schema)
        for partition, count in zip(Partitions(keys).texts, rows, strict=True):
            counts[_key(partition)] += count
        if len(counts) > _MOST_LISTED:
            raise JobError(
                f"{history.store.uri} has over {_MOST_LISTED:,} values of {columns}. Name other columns."
            )
    return +counts


def _only_partitions(
    head: lance.LanceDataset, columns: pa.Schema, statistics: TableStatistics
) -> Iterator[PartitionText | None]:
    """Yields for each fragment the one partition that it is known to hold, or else None."""
    fragments = fragments_of(head)
    if len(fragments) < FEWEST_FILES:
        yield from [None] * len(fragments)
        return
    by_column = [statistics.ranges(head, fragments, name) for name in columns.names]
    for ranges in zip(*by_column, strict=True):
        values = []
        for known, kind in zip(ranges, columns.types, strict=True):
            low, high, has_null = known or (None, None, True)
            if low == high and not has_null:
                values.append(from_comparable(low, kind))
        if len(values) == len(columns):
            yield Partitions(pa.table(values, schema=columns)).texts[0]
        else:
            yield None


def _status(
    table: str,
    files_hash: FilesHash,
    stale_above: StaleAbove,
    partition: PartitionText,
    rows: int,
    published: Published | None,
) -> PartitionStatus:
    if published is None:
        return PartitionStatus(partition, rows, State.UNRECORDED)
    run = published.publication
    if not run.covers(partition):  # its runs have divided the table otherwise
        return PartitionStatus(partition, rows, State.UNCHECKED)
    published = with_files(published, files_hash)
    state = _state(published)
    stale_from = stale_above(published)
    if stale_from:
        state = State.OUT_OF_DATE
    elif state is State.OUT_OF_DATE:
        stale_from = [table]
    return PartitionStatus(
        partition=partition,
        rows=rows,
        state=state,
        stale_from=stale_from,
        version=run.version,
        started_at=run.started_at,
        author=run.author,
        sources=run.sources,
        changed=published.changed_sources,
        published_by=Run(run.run, run.try_number, run.version),
        is_edited=published.is_edited,
    )


def with_files(published: Published, files_hash: FilesHash) -> Published:
    """Adds the answers for the sources that are files."""
    answers = dict(published.inputs)
    for name, source in published.publication.sources.items():
        if "files_hash" not in source:
            continue
        now = files_hash(name, source)
        if now is None:
            answers[name] = Answer.UNKNOWN
        elif now == source["files_hash"]:
            answers[name] = Answer.SAME
        else:
            answers[name] = Answer.CHANGED
    return replace(published, inputs=answers)


def _state(published: Published) -> State:
    if published.input is Answer.CHANGED:
        return State.OUT_OF_DATE
    if published.is_edited:
        return State.EDITED
    if published.input is Answer.SAME:
        return State.UP_TO_DATE
    return State.UNCHECKED


def _with_gaps(listed: dict[_Key, PartitionStatus]) -> list[PartitionStatus]:
    """Returns them in order, with the hours, days, weeks or months that are missing between two others."""
    partitions = in_order_of_values(each.partition for each in listed.values())
    timeline = timeline_of(partitions)
    if timeline:
        partitions += itertools.islice(timeline.gaps(partitions), _MOST_LISTED)
        latest = datetime.max.replace(tzinfo=UTC)
        partitions.sort(key=lambda partition: timeline.moment(partition) or latest)
    return [listed.get(_key(each)) or PartitionStatus(each, 0, State.MISSING) for each in partitions]
