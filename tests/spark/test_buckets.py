"""Spark writes buckets, and joins them without a shuffle."""

import random
import re
from collections import Counter

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from lance_late_fetch.arrow.cast import conform
from lance_late_fetch.arrow.spark_hash import spark_hash
from lance_late_fetch.arrow.types import spark_type
from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.table.store import Store
from tests import steps
from tests.support.buckets import KEYS, play, require_true_layout
from tests.support.engine import crawl, read, rows

BY_URL = NewTable(bucket_by=["url"], buckets=3)
JOIN = "SELECT a.id, a.html, b.id AS other FROM t a JOIN t b USING (url)"


@pytest.fixture(autouse=True)
def without_broadcasts(engine):
    engine.spark.conf.set("spark.sql.autoBroadcastJoinThreshold", "-1")


@pytest.fixture
def plain(tmp_path):
    return crawl(tmp_path / "plain", rows=60)


def bucketed(engine, plain, sql="SELECT * FROM t", **options):
    engine.run(sql, {"t": plain}, **{"new_table": BY_URL, **options})
    return lance.dataset(engine.target)


def about_buckets(engine, sql, **sources):
    return {line for line in engine.explain(sql, **sources).lines() if re.match("(No b|B)uckets", line)}


def test_hash_is_sparks_for_each_type(engine):
    count = max(len(values) for values, _ in KEYS.values()) + 1
    table = pa.table(
        {
            f"c{at}": pa.array([None, *values * count][:count], kind)
            for at, (values, kind) in enumerate(KEYS.values())
        }
    )
    keys = [[name] for name in table.column_names] + [table.column_names]
    hashes = ", ".join(f"hash({', '.join(key)}) AS h{at}" for at, key in enumerate(keys))
    found = engine.result(f"SELECT {hashes} FROM t", t=engine.table(table))
    for key, theirs in zip(keys, found.columns, strict=True):
        columns = [conform(table[name].chunk(0), spark_type(table[name].type))[1:] for name in key]
        assert spark_hash(columns).tolist() == theirs.to_pylist()[1:], table[key[0]].type
    assert {column[0].as_py() for column in found.columns} == set(spark_hash([pa.nulls(1, pa.int8())]))


def test_join_has_no_shuffle_and_no_sort_and_heavy_columns_stay_late(engine, plain):
    table = bucketed(engine, plain)
    assert about_buckets(engine, JOIN, t=table) == {
        "Buckets: t is read in its 3 buckets by url, with no shuffle and no sort."
    }
    assert rows(engine.result(JOIN, t=table)) == rows(engine.eager(JOIN, t=plain))
    assert engine.receipt.late_columns == ["t.html"]
    light = "SELECT a.id, b.id AS other FROM t a JOIN t b USING (url)"
    engine.result(light, t=table)
    assert engine.receipt.shuffle_bytes == 0
    physical = engine.plan(light, t=table).light._jdf.queryExecution().executedPlan().toString()
    assert ("SortMergeJoin" in physical, "Sort [" in physical, "Exchange" in physical) == (True, False, False)


def test_window_over_text_sorts_by_a_hash_unless_the_rows_are_sorted(engine, plain):
    sql = "SELECT id, count(*) OVER (PARTITION BY url) AS n FROM t"
    table = bucketed(engine, plain)
    plans = [
        engine.plan(sql, t=each).light._jdf.queryExecution().executedPlan().toString()
        for each in (plain, table)
    ]
    assert ("Sort [partition_hash" in plans[0], "Sort [" in plans[1]) == (True, False)
    assert (
        rows(engine.result(sql, t=plain))
        == rows(engine.result(sql, t=table))
        == rows(engine.eager(sql, t=plain))
    )


def test_explain_says_why_buckets_are_not_used(engine, plain):
    table = bucketed(engine, plain)
    for sql in (
        "SELECT * FROM t",
        "SELECT ds, count(url) AS n FROM t GROUP BY ds",
        "SELECT DISTINCT upper(url) AS u FROM t",
    ):
        (line,) = about_buckets(engine, sql, t=table)
        assert line.startswith("No buckets: t has 3 buckets by url, but they would spare no shuffle.")
    assert about_buckets(engine, JOIN, t=plain) == set()
    table.insert(read(plain)[:2])
    assert about_buckets(engine, JOIN, t=table) == {
        "Buckets: t is read in its 3 buckets by url, with no shuffle. A bucket is not one sorted run, so Spark sorts it where needed."
    }
    assert rows(engine.result(JOIN, t=table)) == rows(engine.eager(JOIN, t=table))
    table.optimize.compact_files()
    (line,) = about_buckets(engine, JOIN, t=table)
    assert "but 62 rows in 1 fragment were not written into a bucket" in line


def test_plan_knows_where_buckets_would_have_helped(engine, plain):
    assert engine.plan(JOIN, t=plain).shuffled_by == {"t": ["url"]}
    assert engine.plan("SELECT * FROM t ORDER BY url", t=plain).shuffled_by == {}
    assert engine.plan(JOIN, t=bucketed(engine, plain)).shuffled_by == {}


WAYS = {
    "a computed heavy value": {"sql": "SELECT id, url, upper(html) AS html FROM t"},
    "a transform": {"transform": steps.upper_ds, "new_table": NewTable(bucket_by=["ds"], buckets=3)},
    "a key of another type": {
        "sql": "SELECT id, CAST(id AS INT) AS n FROM t",
        "new_table": NewTable({"id": "int64", "n": "int64"}, bucket_by="n", buckets=3),
    },
    "the partition in the key": {
        "sql": "SELECT id, url FROM t",
        "partition": {"day": "x"},
        "new_table": NewTable(bucket_by=["day", "url"], buckets=3),
    },
}


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_any_result_reaches_its_buckets(engine, plain, options):
    options = {"sql": "SELECT * FROM t", "new_table": BY_URL, **options}
    sql = options.pop("sql")
    receipt = engine.run(sql, {"t": plain}, **options)
    engine.run(sql, {"t": plain}, target=f"{engine.target}-plain", **options | {"new_table": None})
    assert rows(read(engine.target)) == rows(read(f"{engine.target}-plain"))
    assert (receipt.rows, require_true_layout(Store.at(engine.target))) == (60, "sorted")
    assert not Store.at(engine.target).list("_airflow_lance/scratch")


@pytest.mark.parametrize(
    ("sql", "key"),
    [
        ("SELECT * FROM t", "wide"),
        (
            "SELECT id, array_join(transform(sequence(1, 150), n -> md5(concat(id, '-', n))), '') AS made FROM t",
            "id",
        ),
    ],
)
def test_no_heavy_value_is_shuffled_into_the_buckets(engine, sql, key):
    chance = random.Random(0)
    source = engine.table(pa.table({"id": range(100), "wide": [chance.randbytes(5000) for _ in range(100)]}))
    receipt = engine.run(sql, {"t": source}, new_table=NewTable(bucket_by=key, buckets=3))
    assert 0 < receipt.shuffle_bytes < 50_000 < receipt.written_bytes / 4
    assert require_true_layout(Store.at(engine.target)) == "sorted"


def test_bucket_that_is_merged_in_several_steps_is_one_sorted_run(engine):
    sql = "SELECT nullif(xxhash64(id) % 500000, 7) AS k, id FROM range(0, 2500000, 1, 3)"
    engine.run(sql, {"t": engine.table(pa.table({"n": [1]}))}, new_table=NewTable(bucket_by="k", buckets=1))
    found = read(engine.target)
    assert (len(found), pc.count_distinct(found["id"]).as_py()) == (2_500_000, 2_500_000)
    nulls = found["k"].null_count
    assert nulls > 0
    assert found["k"][nulls:].null_count == 0
    assert (np.diff(found["k"][nulls:].to_numpy()) >= 0).all()


def test_kept_rows_stay_in_their_buckets(engine, plain):
    bucketed(engine, plain)
    plain.update({"url": "'new'"}, "id < 5")
    receipt = engine.run("SELECT * FROM t", {"t": plain}, keep_unchanged=True)
    assert (receipt.rows_kept, rows(read(engine.target))) == (55, rows(read(plain)))
    assert require_true_layout(Store.at(engine.target)) == "unsorted"


def test_ordered_result_is_refused(engine, plain):
    with pytest.raises(JobError, match="is stored in 3 buckets by url. Leave out the last ORDER BY"):
        bucketed(engine, plain, "SELECT * FROM t ORDER BY score")


@pytest.mark.slow
def test_queries_equal_those_on_plain_copies_after_random_histories(engine, tmp_path):
    met = sum((play(tmp_path / str(seed), seed, 2, engine) for seed in range(len(KEYS))), Counter())
    assert met["asked with buckets"] >= len(KEYS) // 3
