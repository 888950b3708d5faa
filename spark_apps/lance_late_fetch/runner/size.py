"""Estimates how much a job will hand to Spark, so that its launcher can choose the JVM's options."""

import re
from typing import Any

import lance

from lance_late_fetch.reading.addresses import live_rows
from lance_late_fetch.runner.procedure import Workspace
from lance_late_fetch.spec.job import PreparedJob, Size
from lance_late_fetch.spec.query import Bounds
from lance_late_fetch.table.fields import column_ids
from lance_late_fetch.table.pins import open_pinned
from lance_late_fetch.table.store import Store

#: Each column's size is read from the files, which is worth it only for a table of few, large ones.
_MOST_FRAGMENTS = 64
_FEWEST_BYTES = 128 << 20
#: Python workers compute these of a heavy column, so the JVM gets none of its bytes.
_COMPUTED_AT_THE_SCAN = re.compile(
    r"\b(md5|length|octet_length)\s*\(\s*[\w.]+\s*\)|\bsha2\s*\(\s*[\w.]+\s*,\s*256\s*\)", re.IGNORECASE
)


def size_of(prepared: PreparedJob, workspace: Workspace) -> Size | None:
    """Returns None for a job that reads files. It opens each pin, and so raises if a version has vanished."""
    query = prepared.query
    sql = query.sql or query.where
    sizes = []
    if query.target_as and workspace.log.history:
        sizes.append(_size(workspace.log.history.head, workspace.target, None, sql))
    for name, store in workspace.sources.items():
        sizes.append(_size(open_pinned(query.pins[name], store), store, prepared.added_rows.get(name), sql))
    if len(query.pins) < len(query.sources):
        return None
    return Size(sum(size.rows for size in sizes), sum(size.stored_bytes for size in sizes))


def _size(dataset: lance.LanceDataset, store: Store, bounds: Bounds | None, sql: str | None) -> Size:
    """Counts the bytes of the columns that the SQL names. Those of `*` are as a rule late."""
    with store.access("read"):
        totals = dataset.get_version()["metadata"]
        all_rows = int(totals["total_rows"])
        size = int(totals["total_files_size"])
        if bounds is None:
            rows = all_rows
        else:
            rows = sum(live_rows(dataset, bounds).values())
        has_few_large_files = size > _FEWEST_BYTES and int(totals["total_fragments"]) <= _MOST_FRAGMENTS
        if sql and has_few_large_files and dataset.data_storage_version != "0.1":
            size = _named_bytes(dataset, _COMPUTED_AT_THE_SCAN.sub(" ", sql))
    return Size(rows, size * rows // max(all_rows, 1))


def _named_bytes(dataset: lance.LanceDataset, sql: str) -> int:
    named = {
        number
        for name, ids in column_ids(dataset.lance_schema).items()
        if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", sql, re.I)
        for number in ids
    }
    fields: Any = dataset.stats.data_stats().fields  # a list, which pylance annotates as one item
    return sum(field.bytes_on_disk for field in fields if field.id in named)
