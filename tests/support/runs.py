"""Runs without Spark: the same staging and commit code, on rows that tell which run wrote them."""

import uuid
from collections import Counter
from datetime import UTC, datetime

import lance
import pyarrow as pa

from lance_late_fetch.modes.replace import Publication, publish
from lance_late_fetch.reading.assemble import Assembler, Output
from lance_late_fetch.spec.job import Target
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.writing.destination import prepare_destination
from lance_late_fetch.writing.fragments import stage

ROWS = 6


def data(writer, rows=ROWS, **columns):
    constants = {"writer": writer, "ds": "other", "lang": "en", **columns}
    return pa.table(
        {"n": pa.array(range(rows), pa.int64()), **{k: pa.repeat(v, rows) for k, v in constants.items()}}
    )


def staged(
    location, writer, partition, *, rows=ROWS, own_pins=(), columns=None, target_options=None, **receipt
):
    """A run up to its commit, as two tasks. It counts as started now, unless `started_at` is given."""
    table = data(writer, rows, **partition, **(columns or {}))
    target = Target(location.uri, partition, **(target_options or {}))
    destination = prepare_destination(list(table.schema), target, location)
    outputs = [Output(field, field.name) for field in table.schema]
    parts = [stage(part.to_batches(), Assembler(outputs), destination) for part in (table[:2], table[2:])]
    defaults = {
        **{key: uuid.uuid4().hex for key in ("run_key", "task_key", "attempt_id")},
        "started_at": datetime.now(UTC).isoformat(),
        "try_number": 1,
    }
    draft = Receipt(
        location.uri, destination.partition.text, rows, {}, "hash", {"user": writer}, **defaults | receipt
    )
    return Publication(destination, parts, draft, target.allow_empty, own_pins)


def published(location, writer, partition, **options):
    return publish(staged(location, writer, partition, **options))


def head(location, version=None):
    return lance.dataset(location.uri, version=version, storage_options=location.storage_options)


def writers(location, version=None):
    """(ds, writer) → rows, after reading every column."""
    return dict(Counter((row["ds"], row["writer"]) for row in head(location, version).to_table().to_pylist()))
