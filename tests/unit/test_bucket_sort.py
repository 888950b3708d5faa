"""The merge of chunks gives what one sort of each bucket gives, and holds few rows at once."""

import random

import numpy as np
import pyarrow as pa
import pytest

from lance_late_fetch.arrow.cast import conform
from lance_late_fetch.arrow.types import spark_type
from lance_late_fetch.reading.assemble import Output
from lance_late_fetch.reading.buckets import Buckets
from lance_late_fetch.reading.partition import Partition
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing import bucket_sort
from lance_late_fetch.writing.bucket_sort import BucketSort
from lance_late_fetch.writing.destination import Destination
from tests.support.buckets import KEYS
from tests.support.without_spark import shuffled


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(bucket_sort, "_RUN_BYTES", 4000)
    monkeypatch.setattr(bucket_sort, "_CHUNK_BYTES", 200)


def sort_for(stored, key, count, last_if_null=None):
    buckets = Buckets(tuple(map(stored.field, key)), count)
    names = tuple(stored.names)
    destination = Destination(Store.at("unused"), stored, Partition({}), names, False, None, buckets=buckets)
    return BucketSort(tuple(Output(field, field.name) for field in stored), destination, last_if_null)


def chunks_by_bucket(sort, rows, tasks=3):
    shares = [rows.take(np.arange(task, len(rows), tasks)) for task in range(tasks)]
    return shuffled(sort, [batch for share in shares for batch in sort.chunks(share.to_batches(50))])


@pytest.mark.parametrize("last_if_null", [None, "old"])
@pytest.mark.parametrize("name", KEYS)
def test_each_bucket_gets_its_rows_in_order(name, last_if_null):
    chance = random.Random(name)
    values, kind = KEYS[name]
    stored = pa.table(
        {
            "id": range(1500),
            "key": pa.array(chance.choices([None, *values], k=1500), kind),
            "more": chance.choices([None, *range(40)], k=1500),
            "old": chance.choices([None, 1], k=1500),
        }
    )
    light = pa.table(
        {field.name: conform(stored[field.name].chunk(0), spark_type(field.type)) for field in stored.schema}
    )
    sort = sort_for(stored.schema, ["key", "more"], 3, last_if_null)
    buckets = sort.destination.buckets.of_rows(stored.to_batches()[0])

    def place(row):
        is_last = bool(last_if_null) and row["old"] is None
        key = row["key"].encode() if isinstance(row["key"], str) else row["key"]
        return is_last, key is not None, key, row["more"] is not None, row["more"]

    for bucket, chunks in enumerate(chunks_by_bucket(sort, light)):
        found = [row for batch in sort.merged(chunks) for row in batch.to_pylist()]
        expected = light.filter(buckets == bucket).to_pylist()
        assert sorted(found, key=lambda row: row["id"]) == expected
        assert list(map(place, found)) == sorted(map(place, expected))


@pytest.mark.parametrize("distinct", [1, 10, 10**9])
def test_merge_never_holds_the_whole_bucket(distinct):
    rows = pa.table({"key": np.random.default_rng(0).integers(distinct, size=20_000)})
    sort = sort_for(rows.schema, ["key"], 1)
    (chunks,) = chunks_by_bucket(sort, rows)
    sizes = [batch.num_rows for batch in sort.merged(chunks)]
    assert sum(sizes) == len(rows)
    assert max(sizes) < len(rows) / 8


def test_key_that_is_widened_is_hashed_as_it_is_stored():
    stored = pa.schema([("key", pa.int64())])
    light = pa.table({"key": pa.array(range(300, 0, -1), pa.int32())})
    sort = sort_for(stored, ["key"], 4)
    for bucket, chunks in enumerate(chunks_by_bucket(sort, light)):
        found = pa.concat_batches(list(sort.merged(chunks)))
        assert found.schema == light.schema
        assert found["key"].to_pylist() == sorted(found["key"].to_pylist())
        assert set(sort.destination.buckets.of_rows(found.cast(stored))) == {bucket}
