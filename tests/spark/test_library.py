"""The library's verbs go through the same runner as the operators."""

from datetime import date

import lance
import pytest
from pyspark.sql import functions

import lance_late_fetch as late
from lance_late_fetch.errors import JobError, RowsChanged
from tests.support.engine import crawl, read


@pytest.fixture
def raw(tmp_path):
    return crawl(tmp_path / "raw.lance", rows=4).uri


def ids(engine):
    return sorted(read(engine.target)["id"].to_pylist())


def test_increments(engine, raw):
    def run():
        return late.publish(
            late.read(engine.spark, raw, since="target").where("id != 5"), engine.target, incremental=True
        )

    assert run().rows == 4
    assert run() is None
    crawl(raw, rows=4, first=4, mode="append").optimize.compact_files()
    assert (run().rows, ids(engine)) == (3, [0, 1, 2, 3, 4, 6, 7])
    assert late.read(engine.spark, raw, since=1).count() == 4
    with pytest.raises(Exception, match="Only an incremental publish knows"):
        late.read(engine.spark, raw, since="target").count()
    with pytest.raises(JobError, match="must not replace others"):
        late.publish(late.read(engine.spark, raw, since=1), engine.target, overwrite=True)


@pytest.mark.parametrize("use", [lambda frame: frame.cache(), late.fetch], ids=["cache", "fetch"])
def test_rows_that_cannot_be_narrowed_are_not_published_twice(engine, raw, use):
    late.publish(use(late.read(engine.spark, raw, since=0)), engine.target, incremental=True, series="s")
    crawl(raw, rows=4, first=4, mode="append")
    with pytest.raises(JobError, match="Read it with since=1"):
        late.publish(use(late.read(engine.spark, raw, since=0)), engine.target, incremental=True, series="s")
    late.publish(use(late.read(engine.spark, raw, since=1)), engine.target, incremental=True, series="s")
    assert ids(engine) == list(range(8))


def test_incremental_job_is_known_by_its_query_or_its_series(engine, raw):
    def run(step, **options):
        return late.publish(
            step(late.read(engine.spark, raw, since="target")), engine.target, incremental=True, **options
        )

    def tagged(tag):
        return lambda frame: engine.spark.sql(f"SELECT id FROM {{f}} WHERE url != '{tag}'", f=frame)

    assert run(tagged("#1")).rows == 4
    lance.dataset(raw).add_columns({"more": "id"})
    assert run(tagged("#1")) is None
    with pytest.raises(JobError, match="another query"):
        run(tagged("#2"))
    for step in (
        lambda frame: frame.select("id").where(functions.udf(lambda _: True, "boolean")("id")),
        lambda frame: frame.select("id").join(engine.spark.createDataFrame([(1,)], "id long"), "id"),
        lambda frame: frame.select("id").where("rand() < 2"),
    ):
        with pytest.raises(JobError, match="Name the job"):
            run(step)
    assert (run(step, series="named").rows, run(step, series="named")) == (4, None)


def test_retry_with_a_mended_option_is_the_same_run(engine, raw):
    frame, key = late.read(engine.spark, raw), date(2026, 1, 1)
    first = late.publish(frame, engine.target, overwrite=True, run_key=key)
    assert late.publish(frame, engine.target, overwrite=True, run_key=key, merge_schema=True) == first


def test_run_key_makes_a_second_call_a_retry(engine, raw):
    def run(key, ds="a"):
        frame = late.read(engine.spark, raw).where(f"ds = '{ds}'")
        return late.publish(frame, engine.target, replace_partition={"ds": ds}, run_key=key)

    first = run("monday")
    crawl(raw, rows=4, first=4, mode="append")
    assert run("monday") == first
    assert [run("monday", "b").target_version, run("tuesday").target_version] == [2, 3]


def test_explain_and_require_late(engine, raw):
    table = late.read(engine.spark, raw)
    assert "Late: raw.html" in str(late.explain(table.orderBy("id")))
    assert late.explain(table.orderBy("html")).shuffled_columns == ["raw.html"]
    with pytest.raises(JobError, match="raw.html must be late"):
        late.publish(table.orderBy("html"), engine.target, overwrite=True, require_late="html")
    with pytest.raises(JobError, match="cannot be shown: it is read through a cache"):
        late.explain(table.cache().orderBy("id"), require_late="html")
    table.unpersist()


def test_value_that_a_python_function_returns_counts_as_heavy(engine, raw):
    shouted = late.read(engine.spark, raw).select("id", functions.udf(str.upper)("html").alias("loud"))
    assert late.explain(shouted.orderBy("id")).shuffled_columns == ["raw.html"]


def test_receipt_names_each_source_by_its_table(engine, raw):
    crawl(raw, mode="append")
    tables = [late.read(engine.spark, raw, version=version) for version in (1, 2, 2, 2)]
    assert list(late.publish(tables[3], engine.target, overwrite=True).sources) == ["raw"]
    receipt = late.publish(tables[2].union(tables[0]).union(tables[1]), engine.target, overwrite=True)
    assert {name: pin["version"] for name, pin in receipt.sources.items()} == {"raw": 2, "raw_2": 1}


@pytest.mark.parametrize("how", ["planned", "an action", "fetch"])
def test_what_was_read_outside_the_plan_counts_as_the_whole_table(engine, raw, how):
    table = late.read(engine.spark, raw)
    day = table.where("ds = 'a'")
    if how == "an action":
        day = day.withColumn("id", day.id + table.count())
    lance.dataset(raw).delete("id = 1")
    if how == "planned":
        late.publish(day, raw, replace_partition={"ds": "a"})
    else:
        with pytest.raises(RowsChanged):
            late.publish(late.fetch(day) if how == "fetch" else day, raw, replace_partition={"ds": "a"})
