"""The manual's examples run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import lance
import pyarrow as pa
import pytest

import lance_late_fetch
from tests.support.engine import crawl
from tests.support.manual import ROOT, examples


@pytest.mark.slow
def test_command_line_example(tmp_path):
    crawl(tmp_path / "crawl.lance", ["2026-01-03", "2026-01-04"])
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = "".join(examples("docs/buckets.md", "sh") + examples("docs/reference.md", "sh"))
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert "Late: crawl.html" in done.stdout, done.stderr
    assert "Buckets: t is read in its 4 buckets by url" in done.stdout
    assert "version 1" in done.stdout.splitlines()[-1]
    assert lance.dataset(tmp_path / "top.lance").count_rows() == 3


@pytest.mark.slow
def test_first_dag_and_the_pages_that_build_on_it(tmp_path):
    later = {
        "new-data": "pages_per_url",
        "maintenance": "maintain_tables",
        "backfills": "first_seen",
        "deployment": "bundled",
        "up-to-date": "in_step",
        "monitoring": "fill_gaps",
    }
    script = examples("docs/first-dag.md", "sh") + examples("docs/increments.md", "sh") * 2
    for page, dag in later.items():
        (tmp_path / f"{dag}.py").write_text(*examples(f"docs/{page}.md", "python"))
        script.append(f'mv {dag}.py "$AIRFLOW_HOME/dags"; airflow dags test {dag}\n')
    for page in ("up-to-date", "sources", "catalogs"):
        script += examples(f"docs/{page}.md", "sh")
    (images := tmp_path / "lake" / "images").mkdir(parents=True)
    for name in ("a.png", "b.png"):
        shutil.copy(ROOT / "docs" / "calendar.png", images / name)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", "".join(script)],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    for said in (
        "Late: crawl.html stays out of the shuffle",
        "No rows: ds=2026-01-03",
        "newest.lance has 200 rows",
        "has no rows that",
        "Compacted 0",
        "Published 2 partitions with 500 rows",
        "Published 2 partitions with 200 rows",
        "100 rows  up to date",
        "it was given no partition",
    ):
        assert said in done.stdout
    rows = {
        name: lance.dataset(tmp_path / "lake" / f"{name}.lance").count_rows()
        for name in ("counts", "urls", "sorted", "images", "last_pages")
    }
    assert rows == {"counts": 100, "urls": 1000, "sorted": 1000, "images": 1, "last_pages": 100}
    assert "1,000 rows" in (tmp_path / "urls.html").read_text()


def test_example_of_testing_a_job(engine, tmp_path):
    names = {}
    exec(examples("docs/library.md", "python")[0], names)
    names["test_the_best_page_is_kept"](engine.spark, tmp_path)
    assert lance.dataset(tmp_path / "best.lance").count_rows() == 1


@pytest.mark.slow
def test_each_way_to_write_a_top_k_keeps_rows(engine, tmp_path):
    sources = {"crawl": crawl(tmp_path / "crawl.lance", rows=150).uri}
    options = {"sources": sources, "overwrite": True, "keep_unchanged": True}
    queries = examples("docs/up-to-date.md", "sql")[0].splitlines()
    receipts = [lance_late_fetch.publish(engine.spark, engine.target, sql=sql, **options) for sql in queries]
    assert [(each.rows, each.rows_kept) for each in receipts] == [(100, 0), (100, 100)]


@pytest.mark.slow
def test_example_of_a_transform_that_repeats_rows(engine, tmp_path):
    (module := tmp_path / "splitting.py").write_text(*examples("docs/transforms.md", "python"))
    engine.spark.sparkContext.addPyFile(str(module))
    options = {
        "sources": {"pages": tmp_path / "pages.lance"},
        "sql": "SELECT * FROM pages",
        "transform": "splitting:paragraphs",
        "code_version": "1",
        "overwrite": True,
        "keep_unchanged": True,
    }
    for url, text in [("a", "one\n\ntwo"), ("b", "three")]:
        lance.write_dataset(pa.table({"url": [url], "text": [text]}), tmp_path / "pages.lance", mode="append")
        assert lance_late_fetch.publish(engine.spark, engine.target, **options).rows_transformed == 1
    rows = lance_late_fetch.read(engine.spark, engine.target)
    assert sorted(map(tuple, rows.collect())) == [("a", "one"), ("a", "two"), ("b", "three")]
