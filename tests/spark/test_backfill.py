"""Backfills, `target_as`, `new_table` and dynamic partitions on Spark."""

import hashlib
from datetime import UTC, date, datetime

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from airflow_lance.cli import main
from lance_late_fetch import NewTable
from lance_late_fetch.errors import JobError
from lance_late_fetch.modes import dynamic
from lance_late_fetch.spark.driver import run
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.files import Parquet
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import Backfill, ReplaceDynamic
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.table import TableRef
from tests import steps
from tests.support.days import FIRST_SEEN, first_seen_by_duckdb
from tests.support.engine import crawl, page, pins, read, rows, supported

DAY = "SELECT * FROM t WHERE ds = :ds"


def backfill(engine, sql, values, checks=None, new_table=None, query=None, **sources):
    mode = Backfill(
        [{"ds": value} for value in values], skip_unchanged=True, allow_empty=True, new_table=new_table
    )
    query = Query(pins(sources), supported(sql), **query or {})
    job = Job(query, Target(TableRef(engine.target), mode, checks), settings="the same")
    engine.outcome = engine.publish(Job.from_json(job.to_json()))
    return "".join(each["ds"] for each in engine.outcome.to_json()["published"])


def test_each_day_is_deduplicated_against_those_before(engine, caplog):
    source = crawl(engine.folder / "t", "abcd", 24, max_rows_per_file=2)
    with caplog.at_level("INFO"):
        assert backfill(engine, FIRST_SEEN, "abcd", query={"target_as": "seen"}, t=source) == "abcd"
    assert " rows. 3 of 4 done; at most about 0:00:" in caplog.text
    assert {tuple(receipt.late_columns) for receipt in engine.outcome.receipts} == {("t.html",)}
    assert rows(read(engine.target)) == rows(first_seen_by_duckdb(read(source)))
    source.delete("id = 2")
    assert backfill(engine, FIRST_SEEN, "abcd", query={"target_as": "seen"}, t=source) == "cd"
    assert rows(read(engine.target)) == rows(first_seen_by_duckdb(read(source)))
    assert not list(engine.folder.glob("target.lance/_airflow_lance/scratch/*"))


def test_check_fails_one_day_and_those_before_it_stay(engine):
    with pytest.raises(JobError, match="^ds=z: min_rows.*stopped there"):
        backfill(engine, DAY, "azb", Checks(min_rows=1), t=crawl(engine.folder / "t"))
    assert set(read(engine.target)["ds"].to_pylist()) == {"a"}


@pytest.mark.parametrize(
    ("part", "with_a_code_version"),
    [
        ("rand() < 2", "a"),
        ("current_date() > DATE '2020-01-01'", "a"),
        ("DATE 'yesterday' > DATE '2020-01-01'", "a"),
        ("id IN (SELECT id FROM parquet.`{folder}/other.parquet`)", ""),
    ],
)
def test_query_that_may_give_other_rows_always_runs(engine, part, with_a_code_version):
    pq.write_table(pa.table({"id": [0]}), engine.folder / "other.parquet")
    sql, source = f"{DAY} AND {part.format(folder=engine.folder)}", crawl(engine.folder / "t")
    found = [backfill(engine, sql, "a", query={"code_version": v}, t=source) for v in (None, None, "1", "1")]
    assert found == ["a", "a", "a", with_a_code_version]


def runs_twice(engine, sql, **sources):
    return [backfill(engine, sql, "a", **sources) for _ in range(2)] == ["a", "a"]


@pytest.mark.parametrize(
    "part",
    [
        "id IN (SELECT id FROM range(datediff(current_date(), '2020-01-01')))",
        "CAST('10:30:00' AS TIMESTAMP) > TIMESTAMP '2020-01-01'",
        "TIMESTAMP '10:30:00' > TIMESTAMP '2020-01-01'",
        "to_timestamp(concat('1', id % 10, ':30')) > TIMESTAMP '2020-01-01'",
    ],
)
def test_clock_that_the_plan_does_not_show_counts(engine, part):
    assert runs_twice(engine, f"{DAY} AND {part}", t=crawl(engine.folder / "t"))


def test_text_with_a_date_is_no_clock(engine):
    source = engine.table(pa.table({"ds": ["a", "b"], "at": ["2026-01-01 10:30:00", "10:30:00"]}))
    sql = "SELECT ds, hour(at) AS hour FROM t WHERE ds = :ds AND at > TIMESTAMP '2020-01-01' -- not now()"
    assert [backfill(engine, sql, "ab", t=source) for _ in range(2)] == ["ab", "b"]


def with_job(engine, name, **sources):
    return backfill(engine, None, "ab", query={"job": f"tests.steps:{name}", "code_version": "1"}, **sources)


def test_job_that_counts_rows_sees_a_column_that_is_dropped_and_added_again(engine):
    source = crawl(engine.folder / "t")
    source = engine.table(source.to_table().append_column("mark", source.to_table()["id"]))
    assert with_job(engine, "dedupe", t=source) == "ab"
    source.drop_columns(["mark"])
    source.add_columns(pa.field("mark", pa.int64()))
    assert with_job(engine, "dedupe", t=source) == "ab"
    assert read(engine.target)["mark"].null_count == len(read(engine.target))


@pytest.mark.parametrize("name", ["remembers_a_value", "remembers_and_joins"])
def test_job_that_remembers_a_value_has_read_its_source_on_every_day(engine, monkeypatch, name):
    source, marks = crawl(engine.folder / "t"), engine.table(pa.table({"ds": ["a", "b"], "n": [1, 1]}))
    for expected in ({1}, {2}):
        monkeypatch.setattr(steps, "REMEMBERED", [])
        assert with_job(engine, name, t=source, m=marks) == "ab"
        assert set(read(engine.target)["most"].to_pylist()) == expected
        marks.insert(pa.table({"ds": ["z"], "n": [2]}))


def test_external_blob_is_never_taken_for_unchanged(engine):
    (file := engine.folder / "image").write_bytes(b"old")
    images = lance.blob_array([lance.Blob.from_uri(file.as_uri()), b"inside"])
    table = pa.table([["a", "b"], images], schema=pa.schema([("ds", pa.string()), lance.blob_field("image")]))
    source = engine.table(table, data_storage_version="2.2", allow_external_blob_outside_bases=True)
    sql = "SELECT ds, md5(image) AS hash FROM t WHERE ds = :ds"
    assert backfill(engine, sql, "ab", t=source) == "ab"
    file.write_bytes(b"new")
    assert backfill(engine, sql, "ab", t=source) == "a"
    assert hashlib.md5(b"new").hexdigest() in read(engine.target)["hash"].to_pylist()


def test_status_sees_that_a_star_has_gained_a_column(engine):
    backfill(engine, DAY, "a", t=(source := crawl(engine.folder / "t")))
    source.add_columns({"more": "id"})
    assert "Out of date: ds=a." in CliRunner().invoke(main, ["status", engine.target]).stdout


@pytest.mark.parametrize(("columns", "expected"), [("*", "b"), ("id, ds, url, score, html", "")])
def test_column_that_the_target_gains_is_a_change_for_a_star(engine, columns, expected):
    source, own = crawl(engine.folder / "t"), {"target_as": "seen"}
    backfill(engine, DAY, "a", t=source)
    sql = f"SELECT :ds AS ds, xxhash64({columns}) AS id FROM seen WHERE ds < :ds"
    assert backfill(engine, sql, "b", query=own, t=source) == "b"
    lance.dataset(engine.target).add_columns({"more": "id"})
    assert backfill(engine, sql, "b", query=own, t=source) == expected


def test_parquet_source_counts_by_its_files(engine, monkeypatch):
    (folder := engine.folder / "ids.parquet" / "part=1 a").mkdir(parents=True)
    pq.write_table(pa.table({"id": [0, 1]}), folder / "0.parquet")
    sql = f"{DAY} AND id IN (SELECT id FROM ids)"
    sources = {"t": crawl(engine.folder / "t"), "ids": Parquet(str(folder.parent))}
    assert backfill(engine, sql, "ab", **sources) == "ab"
    with monkeypatch.context() as patch:
        patch.setattr(run.InSession, "launch", None)
        assert backfill(engine, sql, "ab", **sources) == ""
    with monkeypatch.context() as patch:  # as for a store that only Spark can list
        patch.setattr("lance_late_fetch.reading.listings._local_parquet", lambda *_: None)
        assert backfill(engine, sql, "ab", **sources) == ""
    pq.write_table(pa.table({"id": [2]}), folder / "1.parquet")
    assert "Out of date: ds=a; ds=b." in CliRunner().invoke(main, ["status", engine.target]).stdout
    assert (backfill(engine, sql, "ab", **sources), len(read(engine.target))) == ("ab", 3)


@pytest.mark.parametrize("first_is_empty", [False, True])
def test_new_table_sets_the_columns_that_the_query_sees_and_writes(engine, first_is_empty):
    sql = """SELECT id, md5(html) hash, array(float(id), 1f) v FROM t
             WHERE ds = :ds AND md5(html) NOT IN (SELECT hash FROM seen WHERE ds < :ds)"""
    source, own = crawl(engine.folder / "t", rows=4), {"target_as": "seen"}
    with pytest.raises(JobError, match="does not exist yet.*new_table"):
        backfill(engine, sql.replace("SELECT hash", "SELECT seen.hash"), "a", query=own, t=source)
    new_table = NewTable({"id": "int64", "hash": "string", "v": "float32[2]"}, True, 2.0)
    backfill(engine, sql, "0ab" if first_is_empty else "ab", new_table=new_table, query=own, t=source)
    table = lance.dataset(engine.target)
    assert (table.schema.field("v").type, table.count_rows()) == (pa.list_(pa.float32(), 2), 4)
    assert (table.has_stable_row_ids, table.data_storage_version) == (True, "2.0")
    table.validate()


def test_result_must_fit_the_schema_of_a_new_table(engine):
    source = crawl(engine.folder / "t")
    for schema, message in [
        ({"id": "int8"}, "could lose data"),
        (pa.schema({"id": pa.int64()}), "no column 'url'"),
    ]:
        with pytest.raises(JobError, match=message):
            backfill(engine, "SELECT id, url FROM t", "a", new_table=NewTable(schema), t=source)
    assert not (engine.folder / "target.lance").exists()


def dynamic_job(engine, sql, source, *columns, **query):
    return Job(
        Query(pins({"t": source}), sql, **query), Target(TableRef(engine.target), ReplaceDynamic(columns))
    )


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["a", "", None]),
        pa.array(["a", "b", None]).dictionary_encode(),
        pa.array([date(2026, 1, 1), date(2026, 1, 2), None]),
        pa.array([datetime(2026, 1, 1, hour, tzinfo=UTC) for hour in range(3)], pa.timestamp("ms", "UTC")),
    ],
    ids=lambda values: str(values.type),
)
def test_dynamic_partitions_of_each_type(engine, values):
    source = engine.table(
        pa.table({"id": range(6), "p": values.take([0, 1, 2] * 2), "html": list(map(page, range(6)))})
    )
    job = dynamic_job(engine, "SELECT * FROM t", source, "p")
    engine.publish(job)
    receipt = engine.publish(
        dynamic_job(engine, "SELECT * FROM t WHERE id IN (1, 2) ORDER BY id", source, "P")
    )
    assert (receipt.late_columns, receipt.partition_rows) == (["t.html"], [1, 1])
    assert sorted(read(engine.target)["id"].to_pylist()) == [0, 1, 2, 3]


def test_too_many_dynamic_partitions_are_refused_before_the_fetch(engine, monkeypatch):
    monkeypatch.setattr(dynamic, "MOST_PARTITIONS", 5)
    monkeypatch.setattr("lance_late_fetch.spark.execution.staging.SparkStaging.write", None)
    job = dynamic_job(engine, "SELECT * FROM t", crawl(engine.folder / "t"), "id")
    with pytest.raises(JobError, match="over 5 partitions by id"):
        engine.publish(job)
