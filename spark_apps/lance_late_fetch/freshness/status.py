"""What a table holds, partition by partition."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache

import pyarrow as pa

from lance_late_fetch.errors import JobError, choices
from lance_late_fetch.freshness.check import Freshness, Published
from lance_late_fetch.freshness.for_a_job import FilesHash
from lance_late_fetch.reading.listings import local_files_hash
from lance_late_fetch.reading.partition import Partitions, distinct_rows, partition_type
from lance_late_fetch.reading.source import files_of
from lance_late_fetch.spec.query import Parquet
from lance_late_fetch.spec.scope import PartitionScope, covers
from lance_late_fetch.spec.status import PartitionStatus, State, TableStatus
from lance_late_fetch.spec.values import MOST_PARTITIONS, PartitionText, day_of, in_order_of_values
from lance_late_fetch.table.columns import find_name
from lance_late_fetch.table.history import History

_MOST_LISTED = 10 * MOST_PARTITIONS


def table_status(freshness: Freshness, columns: Sequence[str]) -> TableStatus:
    history = freshness.log.history
    assert history is not None
    head, listed, files_hash = history.head, [], cache(local_files_hash)
    with history.store.access("read"):
        names = sorted(_column(history, name) for name in columns)
        rows = _rows_by_partition(history, names) if names else {}
        named = freshness.publishers(names).partitions() if names else []
        partitions = {PartitionScope(each).tag: each for each in (*named, *map(dict, rows))}
        for partition in in_order_of_values(partitions.values()):
            count, published = rows.get(tuple(partition.items()), 0), freshness.check(partition)
            if published or count:
                listed.append(_status(partition, count, published, files_hash))
    size = files_of("", head.get_fragments()).bytes
    return TableStatus(
        history.store.uri,
        head.version,
        head.count_rows(),
        size,
        datetime.now(UTC).isoformat(),
        names,
        _with_gaps(listed),
    )


def _column(history: History, name: str) -> str:
    names = history.head.schema.names
    if (found := find_name(name, names)) is None:
        raise JobError(f"{history.store.uri} has no column {name!r}. {choices(name, names)}")
    return found


def _rows_by_partition(history: History, columns: list[str]) -> dict[tuple[tuple[str, str | None], ...], int]:
    schema = pa.schema((name, partition_type(history.head.schema.field(name))) for name in columns)
    counts: Counter[tuple[tuple[str, str | None], ...]] = Counter()
    for batch in history.head.to_batches(columns):
        keys, rows = distinct_rows(batch, schema)
        for partition, count in zip(Partitions(keys).texts, rows, strict=True):
            counts[tuple(partition.items())] += count
        if len(counts) > _MOST_LISTED:
            raise JobError(
                f"{history.store.uri} has over {_MOST_LISTED:,} values of {columns}. Name other columns."
            )
    return counts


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
        now = files_hash(name, Parquet(source["uri"]))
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
    )


def _with_gaps(listed: list[PartitionStatus]) -> list[PartitionStatus]:
    """Adds the days that are missing between the first and the last."""
    days = {day for each in listed if (day := day_of(each.partition))}
    if not days or (max(days) - min(days)).days > _MOST_LISTED:
        return listed
    (column,) = listed[0].partition
    every_day = (min(days) + timedelta(count) for count in range((max(days) - min(days)).days))
    gaps = [PartitionStatus({column: str(day)}, 0, State.MISSING) for day in every_day if day not in days]
    return sorted([*listed, *gaps], key=lambda each: each.partition[column] or "")
