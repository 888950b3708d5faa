"""`keep_unchanged` and saved results on Spark. tests/table has the cases that need none."""

import json

import lance
import pyarrow as pa
import pytest

import lance_late_fetch as late
from lance_late_fetch import runner, verbs
from lance_late_fetch.errors import JobError, LateFetchError
from lance_late_fetch.spark.driver.dry_run import explain
from lance_late_fetch.spark.driver.run import InSession
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.files import Files
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import Upsert
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store
from tests.support import refreshes
from tests.support.every_type import COLUMNS
from tests.support.keeping import EMBEDS, Pair, counts, pages
from tests.support.without_spark import LocalLauncher

BEST = "SELECT * FROM t WHERE id IN (SELECT max(id) FROM t GROUP BY title)"


@pytest.fixture
def pair(engine, tmp_path):
    return Pair(tmp_path, InSession(engine.spark), rows=200)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_random_histories_equal_a_fresh_run(engine, seed, tmp_path):
    assert refreshes.play(seed, tmp_path, InSession(engine.spark), steps=3)["refreshes"] == 4


@pytest.mark.parametrize(
    "sql", [BEST, BEST.replace("*", "id, upper(heavy_html) AS loud")], ids=["taken", "computed"]
)
def test_heavy_values_stay_out_of_the_shuffle(pair, sql):
    pair.source.update({"heavy_html": "repeat(md5(title), 2000)"})
    pair.run(sql)
    pair.source.update({"heavy_html": "'new'"}, "id = 3")
    receipt = pair.run(sql)
    assert counts(receipt) == (199, 1, 1)
    assert receipt.shuffle_bytes < 100_000
    assert receipt.fetched_bytes < 1000


@pytest.mark.parametrize("heavy_bytes", [-1, 1 << 20], ids=["fetched", "carried"])
def test_every_type_is_found_unchanged(pair, engine, monkeypatch, heavy_bytes):
    monkeypatch.setattr("lance_late_fetch.reading.survey.HEAVY_BYTES", heavy_bytes)
    table = pa.table({"id": range(5), **COLUMNS})
    lance.write_dataset(table, pair.source_store.uri, mode="overwrite")
    pair.run()
    pair.append(table[1:2])
    assert counts(pair.run()) == (5, 1, 0)


def test_files_are_compared_too(pair, tmp_path):
    (folder := tmp_path / "files").mkdir()

    def load(name, ids):
        (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in pages(ids).to_pylist()))
        return counts(pair.run(sources={"t": Files(str(folder), "json")}))

    assert load("a.json", range(50)) == (0, 50, 0)
    assert load("late.json", [50]) == (50, 1, 0)
    assert load("a.json", range(1, 50)) == (50, 0, 1)


def test_checks_see_the_rows_that_stay_and_no_others(pair):
    pair.append(pages([0, 1], "b"))
    pair.run(keep_unchanged=False)
    options = {"replace_partition": {"ds": "a"}, "checks": Checks(unique=["id"], min_rows=199)}
    pair.source.update({"title": "'new'"}, "id = 5")
    assert counts(pair.run("SELECT * FROM t WHERE ds = 'a'", **options)) == (199, 1, 1)
    pair.append(pages([7]))
    with pytest.raises(JobError, match="id=7"):
        pair.run("SELECT * FROM t WHERE ds = 'a'", **options)


def test_ordered_result_is_refused_with_a_top_k_that_works(pair):
    with pytest.raises(JobError, match=r"WHERE id IN \(SELECT id FROM t ORDER BY score DESC LIMIT 100\)"):
        pair.run("SELECT * FROM t ORDER BY id DESC LIMIT 5")
    for expected in ((0, 5, 0), (4, 1, 1)):
        assert (
            counts(pair.run("SELECT * FROM t WHERE id IN (SELECT id FROM t ORDER BY id DESC LIMIT 5)"))
            == expected
        )
        pair.append(pages([500]))


def test_explain_says_whether_rows_can_be_kept_and_what_a_function_costs(engine, pair):
    assert "can keep the rows" in str(engine.explain("SELECT * FROM t", t=pair.source))
    assert "cannot keep rows" in str(engine.explain("SELECT * FROM t ORDER BY id", t=pair.source))


def test_explain_knows_that_a_series_of_upserts_keeps_no_rows(engine, pair):
    target = Target(Store.at(engine.target).table, Upsert(["id"]))
    pin = pin_version(Store.at(pair.source.uri))
    runner.run(
        Job(Query({"t": pin.starting("target")}, "SELECT * FROM t"), target), Credentials(), LocalLauncher()
    )
    explanation = explain(engine.spark, Query({"t": pin}, "SELECT * FROM t"), Credentials(), target)
    assert "cannot keep rows, because increments" in str(explanation)


@pytest.mark.parametrize("how", ["raise", "kill"])
def test_results_outlive_a_failed_job_and_a_killed_worker(pair, how):
    options = EMBEDS | {"batch_rows": 10, "keep_unchanged": False}
    pair.meter.die(how, after_rows=150)
    if how == "raise":
        with pytest.raises(LateFetchError, match="the model is gone"):
            pair.run(**options)
        pair.meter.mend()
    pair.run(**options)
    assert pair.column("id") == list(range(200))
    assert how == "kill" or pair.meter.paid() == list(range(200))


def test_saved_results_keep_the_query_s_order(pair):
    sql = "SELECT * FROM t ORDER BY id DESC"
    pair.meter.die("raise", after_rows=100)
    with pytest.raises(LateFetchError):
        pair.run(sql, transform="chunks", keep_unchanged=False, batch_rows=10)
    pair.meter.mend()
    pair.run(sql, transform="chunks", keep_unchanged=False, batch_rows=10)
    assert pair.target.to_table()["id"].to_pylist() == [n for n in range(199, -1, -1) for _ in range(n % 4)]


def test_own_columns_are_seen_only_if_they_are_named(pair):
    pair.meter.fail_on(7)
    assert pair.add_columns(**EMBEDS, max_failed_rows=1).rows_failed == 1
    pair.meter.mend()
    pair.meter.calls()
    columns = ["id", "ds", "title", "heavy_html", "vector"]
    for sql, rows, more in [
        ("SELECT * FROM t", 200, []),
        ("SELECT * FROM t WHERE _error_vector IS NULL", 199, []),
        ("SELECT *, _error_vector FROM t", 200, ["_error_vector"]),
    ]:
        assert pair.run(sql, keep_unchanged=False, replace_schema=True).rows == rows
        assert pair.target.schema.names == [*columns, *more]
    pair.add_columns(**EMBEDS)
    assert pair.meter.paid() == [7]


def test_revert_brings_back_what_its_rows_were_made_from(pair):
    day = {"replace_partition": {"ds": "a"}, **EMBEDS}
    first = pair.run(**day)
    pair.run(**day, code_version="2")
    revert = verbs.Revert(uri=pair.store.table, partition={"ds": "a"}, to_version=first.target_version)
    pair.publish(revert.to_job())
    pair.meter.calls()
    assert counts(pair.run(**day)) == (200, 0, 0)
    assert pair.meter.paid() == []


def test_withheld_input_costs_no_call_and_never_counts_as_one_without_rows(pair):
    def take_down(lift):
        sources = {"t": pin_version(pair.source_store)}
        sql = "SELECT title FROM t WHERE id = 4"
        verb = verbs.Takedown(uri=pair.store.table, key=["title"], sql=sql, sources=sources, lift=lift)
        pair.publish(verb.to_job())

    pair.run(**EMBEDS)
    pair.meter.calls()
    take_down(lift=False)
    assert (pair.run(**EMBEDS).rows_withheld, pair.meter.paid()) == (1, [])
    take_down(lift=True)
    assert (pair.run(**EMBEDS).rows_added, pair.meter.paid()) == (1, [4])


def test_frame_is_skipped_only_if_it_is_the_same_query(pair, engine):
    def is_skipped(where):
        frame = late.read(engine.spark, pair.source.uri).where(where)
        return late.publish(frame, pair.store.uri, overwrite=True, skip_unchanged=True).was_up_to_date

    wheres = ["id < 10", "id < 10", "id >= 15", "rand() < 2", "rand() < 2"]
    assert list(map(is_skipped, wheres)) == [False, True, False, False, False]


def test_receipt_is_a_source(pair, engine, tmp_path):
    above = pair.run()
    below = late.publish(
        engine.spark, tmp_path / "below", sources={"t": above}, sql="SELECT id FROM t", overwrite=True
    )
    assert (below.rows, below.sources["t"]["version"]) == (above.rows, above.target_version)
