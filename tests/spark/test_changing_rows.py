"""Upserts, deletes and reverts on Spark."""

import logging
from datetime import date, datetime
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from airflow_lance.report.contents import gather
from airflow_lance.report.page import render
from lance_late_fetch.errors import JobError, Superseded
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Job, Target, query_hash
from lance_late_fetch.spec.modes import Delete, Upsert
from lance_late_fetch.spec.modes.delete import rows_to_delete
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.table.store import Store
from tests.support import changes
from tests.support.changes import revert_job
from tests.support.engine import crawl, pins, read, rows

SECRET = "alice@example.com"


def upsert(engine, source, sql="SELECT * FROM t", uri=None, key=("k",), checks=None, attempt=None, **options):
    query = Query(pins({"t": engine.table(source)}), sql, target_as="old" if " old" in sql else None)
    return engine.publish(
        Job(
            query,
            Target(TableRef(uri or engine.target), Upsert(key, **options), checks),
            attempt or Attempt(),
        )
    )


def delete_job(uri, where, parameters=None, allow_empty=False, **sources):
    return Job(
        rows_to_delete(where, pins(sources), parameters or {}), Target(TableRef(uri), Delete(allow_empty))
    )


@pytest.mark.parametrize("seed", [2, 3])
def test_upserts_and_deletes_equal_lances(engine, tmp_path, seed):
    changes.compare_with_lance(
        tmp_path,
        seed,
        lambda store, table, **options: upsert(engine, table, uri=store.uri, **options),
        lambda store, where, **options: engine.publish(delete_job(store.uri, where, **options)),
        steps=4,
    )


def test_bad_keys_are_shown_and_checks_run(engine):
    with pytest.raises(JobError, match=r"(?s)needs a key \(k\).*k is null in 1 row;.*k=5 2 times"):
        upsert(engine, changes.values("new", [5, 5, 6, None]))
    with pytest.raises(JobError, match="min_rows"):
        upsert(engine, changes.values("new", [5]), checks=Checks(min_rows=2))
    assert Store.at(engine.target).open() is None


def test_update_reads_only_its_target(engine):
    lance.write_dataset(changes.values("old", [1, 2]), engine.target)
    query = Query({}, "SELECT k, upper(writer) AS writer FROM old WHERE k = 2", target_as="old")
    engine.publish(Job(query, Target(TableRef(engine.target), Upsert("k"))))
    assert changes.writers(Store.at(engine.target)) == [(1, "old"), (2, "OLD")]


def test_only_if_newer_and_a_late_retry(engine):
    sql = "SELECT t.* FROM t LEFT JOIN old USING (k) WHERE old.k IS NULL OR t.writer > old.writer"
    store = Store.at(engine.target)
    upsert(engine, changes.values("b", [1, 2]), sql)
    changes.staged(
        store, changes.upsert_job(store, attempt=Attempt(run_key="late")), changes.values("dies", [2])
    )
    upsert(engine, pa.table({"k": [1, 2, 3], "writer": ["a", "c", "a"]}), sql)
    with pytest.raises(Superseded, match="unpublished"):
        upsert(engine, changes.values("late", [2]), attempt=Attempt(run_key="late", try_number=2))
    assert changes.writers(store) == [(1, "b"), (2, "c"), (3, "a")]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        (
            "row_number() OVER (PARTITION BY url ORDER BY score DESC) > 1",
            "score IN (SELECT max(score) FROM target GROUP BY url)",
        ),
        ("_rowaddr NOT IN (SELECT min(_rowaddr) FROM target GROUP BY md5(html))", "id < 13"),
        ("url IN (SELECT url FROM banned) -- by request", "url <> 'u3'"),
        ("url NOT IN (SELECT url FROM banned)", "true"),
        ("EXISTS (SELECT 1 FROM banned b WHERE b.url = target.url) AND ds = :ds", "url <> 'u3' OR ds <> 'a'"),
        ("html LIKE '<p>1%'", "html NOT LIKE '<p>1%'"),
    ],
)
def test_delete_keeps_what_plain_spark_keeps(engine, where, kept):
    table, banned = (
        crawl(engine.target, rows=40, max_rows_per_file=15),
        engine.table(pa.table({"url": ["u3", None]})),
    )
    table.delete("id = 20")
    expected, files = (
        engine.eager(f"SELECT * FROM target WHERE {kept}", target=table),
        set(Path(table.uri).glob("data/*")),
    )
    receipt = engine.publish(delete_job(table.uri, where, {"ds": "a"}, banned=banned))
    assert (rows(read(table.uri)), receipt.rows_removed) == (rows(expected), 39 - len(expected))
    assert set(Path(table.uri).glob("data/*")) == files


@pytest.mark.parametrize(
    ("where", "said"),
    [
        (f"url = '{SECRET}' OR url = :who", "Deleted"),
        (f"urll = '{SECRET}'", "Did you mean"),
        (f"url = = '{SECRET}'", "PARSE_SYNTAX_ERROR"),
        (f"url = '{SECRET}') UNION SELECT 0 WHERE (true", "PARSE_SYNTAX_ERROR"),
        ("raise_error(concat(url, :who)) IS NULL", "withheld"),
    ],
)
def test_condition_is_written_nowhere(engine, caplog, where, said):
    caplog.set_level(logging.INFO, "lance_late_fetch")
    job = delete_job(crawl(engine.target).uri, where, {"who": SECRET})
    try:
        outcome = engine.publish(job, for_report=True)
    except Exception as error:  # noqa: BLE001
        outcome = error
    stored = b"".join(path.read_bytes() for path in Path(engine.target).rglob("*") if path.is_file())
    page = render(gather(job, Credentials(), outcome))
    logged = [record.getMessage() for record in caplog.records if record.name.startswith("lance_late_fetch")]
    assert said in page
    assert SECRET not in f"{stored}{page}{outcome!r}{logged}"
    assert query_hash(job.query, job.target) == query_hash(rows_to_delete("true", {}, {}), job.target)


@pytest.mark.parametrize(
    "days", [["a", "b'"], [date(2026, 1, 1), date(2026, 1, 2)], [datetime(2026, 1, 1), datetime(2026, 1, 2)]]
)
def test_revert_gives_the_old_rows_in_todays_columns(engine, days):
    table = crawl(engine.target, days)
    table.update({"score": "-1.0"})
    table.alter_columns({"path": "html", "name": "page"})
    table.drop_columns(["url"])
    table.add_columns({"lang": "nullif('en', page)"})
    engine.publish(revert_job(TableRef(table.uri), {"DS": str(days[1])}, 1, force=False))
    old = read(lance.dataset(table.uri, version=1)).to_pylist()
    assert read(table.uri).sort_by("id").to_pylist() == [
        {"id": r["id"], "ds": r["ds"], "page": r["html"]}
        | ({"score": r["score"], "lang": None} if r["id"] % 2 else {"score": -1, "lang": "en"})
        for r in old
    ]


@pytest.mark.parametrize(
    "where",
    [
        "url IN (SELECT url FROM list)",
        "url IN (SELECT DISTINCT lower(url) FROM list WHERE uri IS NOT NULL)",
        "(url, ds) IN (SELECT url, day FROM list)",
        "EXISTS (SELECT 1 FROM list WHERE url = target.url)",
    ],
)
def test_subquery_that_names_the_targets_own_column_is_refused(engine, where):
    table = lance.write_dataset(pa.table({"url": ["u1", "u2", None], "ds": ["a"] * 3}), engine.target)
    listed = engine.table(pa.table({"uri": ["u1"], "day": ["a"]}))
    with pytest.raises(JobError, match="'url', which is the outer table's own column"):
        engine.publish(delete_job(table.uri, where, list=listed))
    assert lance.dataset(engine.target).version == 1


def test_value_from_a_list_reaches_no_error(engine):
    table = lance.write_dataset(pa.table({"at": pa.array([1, 2], pa.timestamp("us"))}), engine.target)
    listed = engine.table(pa.table({"at": pa.array([1767225600123456789], pa.timestamp("ns"))}))
    with pytest.raises(JobError, match="withheld") as failure:
        engine.publish(delete_job(table.uri, "at IN (SELECT at FROM list)", list=listed))
    assert "123456789" not in str(failure.value)


def test_revert_counts_the_keys_on_spark(engine):
    lance.write_dataset(pa.table({"k": [1, 2, None], "ds": ["a", "b", "a"]}), engine.target)
    upsert(engine, pa.table({"k": [1, 3], "ds": ["b", "c"]}))
    for ds, error in (("a", "1 key twice"), ("b", "would lose keys")):
        with pytest.raises(JobError, match=error):
            engine.publish(revert_job(TableRef(engine.target), {"ds": ds}, 1, force=False))
    assert engine.publish(revert_job(TableRef(engine.target), {"ds": "c"}, 1, force=False)).rows_removed == 1
