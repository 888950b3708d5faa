"""Progress, figures, advice and the page, from real runs."""

import logging
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_lance.report.advice import advice
from airflow_lance.report.contents import gather
from airflow_lance.report.page import render
from lance_late_fetch.errors import LateFetchError
from lance_late_fetch.spark.reporting import progress
from lance_late_fetch.spec.calls import CallLimits
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.files import Parquet
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import Overwrite
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.table import TableRef
from tests.support.engine import crawl, pins, read


@pytest.fixture
def reported(engine):
    def report(sql, checks=None, parameters=None, transform=None, **sources):
        job = Job(
            Query(pins(sources), sql, parameters or {}, transform=transform),
            Target(TableRef(engine.target), Overwrite(), checks),
        )
        try:
            outcome = engine.publish(job, for_report=True)
        except LateFetchError as error:
            outcome = error
        return gather(job, Credentials(), outcome)

    return report


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(render(report))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def kinds(report):
    return [line.partition(":")[0] for line in advice(report)]


def test_figures_are_those_of_the_data(reported, engine, tmp_path):
    source = crawl(tmp_path / "t", rows=1000)
    # The sort makes Spark scan twice.
    report = reported("SELECT * FROM t WHERE ds = 'a' AND score * 2 < 1 ORDER BY score", t=source)
    measured, result = report.measurements, read(engine.target)
    assert [(scan.source_rows, scan.rows, scan.is_complete) for scan in measured.scans] == [(1000, 500, True)]
    assert measured.query_rows == measured.written_rows == result.num_rows < 500
    (late,) = measured.late
    assert late.fetched_bytes == pytest.approx(result["html"].nbytes, rel=0.02)
    assert late.estimated_scan_bytes == pytest.approx(
        source.to_table(filter="ds = 'a'")["html"].nbytes, rel=0.2
    )
    assert measured.written_bytes == sum(path.stat().st_size for path in Path(engine.target).glob("data/*"))
    assert 0 < measured.shuffle_bytes == report.receipt.shuffle_bytes < late.fetched_bytes
    assert all(0 < stage.median_seconds <= stage.slowest_seconds for stage in measured.stages)
    assert advice(report) == []
    page = Page(report)
    assert all(text in page.text for text in (f"{result.num_rows} rows", source.uri, "t.html", "an estimate"))
    assert list(Path(engine.target).glob("_airflow_lance/messages/*")) == []


def test_large_shuffle_by_a_key_suggests_buckets(reported, tmp_path, monkeypatch):
    report = reported("SELECT url, count(*) AS n FROM t GROUP BY url", t=crawl(tmp_path / "t"))
    assert advice(report) == []
    monkeypatch.setattr("airflow_lance.report.advice._NOTABLE_SHUFFLE_BYTES", 1)
    monkeypatch.setattr("airflow_lance.report.advice._ROWS_WORTH_BUCKETS", 20)
    (line,) = advice(report)
    assert (
        "shuffled t by url, after reading 20 rows. Write that table with NewTable(bucket_by=['url']" in line
    )


@pytest.mark.parametrize("hint", ["BROADCAST(b)", "MERGE(b)"])
@pytest.mark.parametrize("size", [100, 3000], ids=["tiny", "cached"])
def test_join_that_multiplies_rows(reported, tmp_path, hint, size):
    a, b = crawl(tmp_path / "a", rows=size), crawl(tmp_path / "b", rows=40)
    report = reported(f"SELECT /*+ {hint} */ a.* FROM a JOIN b ON a.ds = b.ds", a=a, b=b)
    assert [(j.left_rows, j.right_rows, j.rows) for j in report.measurements.joins] == [(size, 40, 20 * size)]
    assert kinds(report) == ["A join multiplies rows"]
    assert kinds(reported(f"SELECT /*+ {hint} */ a.* FROM a JOIN b ON a.id = b.id", a=a, b=b)) == []


def test_heavy_column_in_a_shuffle_and_small_files(reported, tmp_path):
    source = crawl(tmp_path / "t", rows=100, max_rows_per_file=1)
    report = reported("SELECT html, count(*) AS n FROM t GROUP BY html", t=source)
    assert kinds(report) == ["Heavy column in a shuffle", "Many small files"]
    assert "t has 100 fragments" in Page(report).text
    assert report.measurements.late == []


@pytest.mark.parametrize(("key", "expected"), [("if(id < 190000, 0, id)", ["Skew"]), ("id", [])])
def test_skew(reported, engine, key, expected):
    engine.spark.conf.set("spark.sql.shuffle.partitions", "4")
    engine.spark.conf.set("spark.sql.adaptive.coalescePartitions.enabled", "false")
    sql = f"SELECT id, row_number() OVER (PARTITION BY {key} ORDER BY id) AS n FROM t"
    assert kinds(reported(sql, t=engine.table(pa.table({"id": range(200_000)})))) == expected


def test_scan_is_counted_whole_or_called_incomplete(reported, engine, tmp_path):
    source = crawl(tmp_path / "t", rows=1000)
    twice = reported("SELECT * FROM t WHERE id < 100 UNION ALL SELECT * FROM t WHERE id >= 700", t=source)
    assert [(scan.rows, scan.is_complete) for scan in twice.measurements.scans] == [(400, True)]
    assert [stage.name for stage in twice.measurements.stages].count("Fetch and write") == 1
    pq.write_table(source.to_table(), tmp_path / "t.parquet")
    for t in (source, Parquet(str(tmp_path / "t.parquet"))):
        assert not re.search(r"\b0 rows|about 0 B", Page(reported("SELECT * FROM t LIMIT 5", t=t)).text)


def test_figures_that_cannot_be_had_fail_no_run(reported, tmp_path, monkeypatch):
    monkeypatch.setattr("lance_late_fetch.catalyst.metrics.joins", lambda _: 1 / 0)
    report = reported("SELECT t.* FROM t JOIN t u USING (id)", t=crawl(tmp_path / "t"))
    assert (report.receipt.rows, report.measurements) == (20, None)


def test_slow_task_and_spill(reported, tmp_path):
    report = reported("SELECT * FROM t", t=crawl(tmp_path / "t"))
    stage = replace(report.measurements.stages[0], median_seconds=5, slowest_seconds=60, spilled_bytes=10**9)
    assert kinds(replace(report, measurements=replace(report.measurements, stages=[stage]))) == [
        "Skew",
        "Spill",
    ]


def test_failed_run_has_a_report_in_which_text_stays_text(reported, engine):
    markup = "</pre><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7 * 7 }}"
    source = engine.table(pa.table({"<i>key": [markup] * 2}))
    sql = f"SELECT * FROM `<u>t` WHERE `<i>key` = :p -- {markup}"
    report = reported(sql, Checks(unique=["<i>key"]), {"p": markup}, **{"<u>t": source})
    page = Page(report)
    assert markup in report.error
    assert report.measurements.written_rows == 2
    assert "The table is unchanged" in page.text
    assert page.text.count(markup) == 4  # in the error, the query, the parameter and the pushed filter
    assert "no commit seen" in page.text
    assert page.tags.isdisjoint({"script", "img", "i", "u", "link"})
    assert page.attributes.isdisjoint({"src", "href", "onerror"})


@pytest.mark.parametrize(
    ("sql", "shown"),
    [
        ("SELECT nope FROM t", "no figures"),
        ("SELECT raise_error('stop') IS NULL AS x FROM t", "not measured"),
    ],
)
def test_report_of_a_run_that_ends_early(reported, tmp_path, sql, shown):
    assert shown in Page(reported(sql, t=crawl(tmp_path / "t"))).text


def test_progress_within_a_task(engine, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "SECONDS_APART", 0.1)
    caplog.set_level(logging.INFO, "lance_late_fetch")
    model = {"transform": "tests.steps:slow", "calls": CallLimits(batch_rows=10)}
    query = Query(pins({"t": crawl(tmp_path / "t", rows=100)}), "SELECT * FROM t", **model)
    engine.publish(Job(query, Target(TableRef(engine.target), Overwrite())))
    line = r"Fetch and write: (\d+) of 100 rows, [\d.]+ kB fetched; 0 of 1 tasks done; about 0:00:\d\d left"
    done = list(map(int, re.findall(line, caplog.text)))
    assert done == sorted(done)
    assert len(set(done)) > 2
    assert list(Path(engine.target).glob("_airflow_lance/scratch/progress/*")) == []


def test_progress_names_the_query_while_it_runs(reported, engine, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "SECONDS_APART", 0.1)
    caplog.set_level(logging.INFO, "lance_late_fetch")
    sql = "SELECT dawdle(id) AS key, count(*) AS n FROM t GROUP BY 1"
    query = Query(pins({"t": crawl(tmp_path / "t", rows=5)}), sql, functions={"dawdle": "tests.steps:dawdle"})
    engine.publish(Job(query, Target(TableRef(engine.target), Overwrite())))
    assert re.findall(r"(Query and sort|Fetch and write): ", caplog.text)[:5] == ["Query and sort"] * 5


@pytest.mark.parametrize(
    ("sql", "warning"),
    [
        ("SELECT count(*) AS n FROM t WHERE ds = 'c'", "the query read none from t"),
        ("SELECT * FROM t WHERE score * 2 > 5", "the result is empty"),
    ],
)
def test_run_without_rows_warns_at_the_top(reported, tmp_path, sql, warning):
    top = Page(reported(sql, t=crawl(tmp_path / "t"))).text.partition("Published")[0]
    assert all(words in top for words in (warning, "min_rows", "LanceRowsSensor"))
