"""Estimates how much a job will hand to Spark, so that its launcher can choose the JVM's options."""

import re
from dataclasses import replace
from typing import Any, TypeVar

import lance

from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.reading.addresses import live_rows
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.query import Bounds
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table.fields import column_ids
from lance_late_fetch.table.pins import open_pinned
from lance_late_fetch.table.store import Store

#: Each column's size is read from the files, which is worth it only for a table of few, large ones.
_MOST_FRAGMENTS, _FEWEST_BYTES = 64, 128 << 20

J = TypeVar("J", bound=Job)


def with_size(job: J, credentials: Credentials, log: ReceiptLog) -> J:
    """Sets `Job.size`. It opens each pin for that, and so raises if a version has vanished."""
    query, sizes = job.query, []
    sql = query.sql or query.where
    if query.target_as and log.history:
        sizes.append(_size(log.history.head, log.store, None, sql))
    for name, pin in query.pins.items():
        store = Store(pin.table, credentials.sources.get(name, {}))
        sizes.append(_size(open_pinned(pin, store), store, query.added_rows.get(name), sql))
    if len(query.pins) < len(query.sources):
        return job
    return replace(job, size=(sum(rows for rows, _ in sizes), sum(size for _, size in sizes)))


def _size(
    dataset: lance.LanceDataset, store: Store, bounds: Bounds | None, sql: str | None
) -> tuple[int, int]:
    """Returns the rows, and the stored bytes of the columns that the SQL names. Those of `*` are as a rule late."""
    with store.access("read"):
        totals = dataset.get_version()["metadata"]
        every, size = int(totals["total_rows"]), int(totals["total_files_size"])
        rows = every if bounds is None else sum(live_rows(dataset, bounds).values())
        has_few_large_files = size > _FEWEST_BYTES and int(totals["total_fragments"]) <= _MOST_FRAGMENTS
        if sql and has_few_large_files and dataset.data_storage_version != "0.1":
            size = _named_bytes(dataset, sql)
    return rows, size * rows // max(every, 1)


def _named_bytes(dataset: lance.LanceDataset, sql: str) -> int:
    named = {
        number
        for name, ids in column_ids(dataset.lance_schema).items()
        if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", sql, re.I)
        for number in ids
    }
    fields: Any = dataset.stats.data_stats().fields  # a list, which pylance annotates as one item
    return sum(field.bytes_on_disk for field in fields if field.id in named)
