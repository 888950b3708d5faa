"""Splicing through real queries."""

import random
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from airflow_lance.report.contents import gather
from airflow_lance.report.page import render
from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import Overwrite
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.table import TableRef
from lance_late_fetch.writing.splice import SETTING
from tests import steps
from tests.support.engine import pins, read, rows
from tests.support.splicing import text, vectors

ROWS = 240


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    chance = random.Random(0)
    table = pa.table(
        {
            "id": range(ROWS),
            "url": [f"u{n % 90}" for n in range(ROWS)],
            "html": [None if n % 17 == 3 else text(chance, 40_000) for n in range(ROWS)],
            "vector": pa.array(vectors(chance, ROWS), pa.list_(pa.float32(), 128)),
        }
    )
    dataset = lance.write_dataset(table, tmp_path_factory.mktemp("pages"), max_rows_per_file=100)
    dataset.delete("id % 13 = 0")
    return dataset


def publish(engine, pages, new_table=None, **query):
    mode = Overwrite(new_table=new_table) if new_table else Overwrite()
    job = Job(Query(pins({"t": pages}), "SELECT * FROM t", **query), Target(TableRef(engine.target), mode))
    receipt = engine.publish(job, for_report=True)
    return receipt, render(gather(job, Credentials(), receipt))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM t WHERE id IN (SELECT max(id) FROM t GROUP BY url) ORDER BY id",
        "SELECT id, html AS page, vector FROM t ORDER BY xxhash64(id)",
        "SELECT id, n, html FROM t JOIN VALUES (1), (4) AS every(n) ON id % n = 0 ORDER BY id, n",
        "SELECT a.id, a.html, b.html AS next, b.vector FROM t a LEFT JOIN t b ON b.id = a.id + 1 ORDER BY a.id",
    ],
    ids=["deduplicated", "shuffled", "repeated", "padded"],
)
def test_result_is_that_of_plain_spark(engine, pages, sql):
    assert engine.result(sql, t=pages).to_pylist() == engine.eager(sql, t=pages).to_pylist()
    assert engine.receipt.spliced_bytes > 0.9 * engine.receipt.fetched_bytes > 0


def test_explain_says_which_path_is_used(engine, pages):
    assert engine.explain("SELECT * FROM t", t=pages).spliced_columns == ["t.html", "t.vector"]
    united = engine.explain("SELECT html FROM t UNION ALL SELECT html FROM u", t=pages, u=pages)
    assert "Not spliced: t.html is decoded, because it unites several columns." in str(united)


def test_other_file_version_is_decoded_and_the_report_says_so(engine, pages):
    receipt, page = publish(engine, pages, NewTable(file_version="2.0"))
    assert (receipt.spliced_bytes, rows(read(engine.target))) == (0, rows(read(pages)))
    assert "t.html had to be decoded: the source has file version" in page


def test_setting_turns_it_off(engine, pages):
    engine.spark.conf.set(SETTING, "False")
    assert (publish(engine, pages)[0].spliced_bytes, rows(read(engine.target))) == (0, rows(read(pages)))


@pytest.mark.parametrize(
    ("query", "column"),
    [
        ({"transform": "tests.steps:url_size", "read_columns": ("URL",)}, "url"),
        ({"transform": "tests.steps:size"}, "html"),
    ],
    ids=["passes it by", "handed on"],
)
def test_beside_a_transform(engine, pages, query, column):
    receipt, result = publish(engine, pages, **query)[0], read(engine.target).sort_by("id")
    assert result.select(["id", "html", "vector"]).to_pylist() == read(pages).drop_columns("url").to_pylist()
    assert result["size"].to_pylist() == [value and len(value) for value in read(pages)[column].to_pylist()]
    assert receipt.spliced_bytes > 0.9 * receipt.fetched_bytes


@pytest.mark.parametrize("step", ["copies", "normalises_in_place", "negates_late_rows_in_place"])
def test_transform_gives_one_table_with_splicing_on_and_off(engine, pages, step):
    expected = pa.table(getattr(steps, step)(read(pages).combine_chunks().to_batches()[0]))
    for setting in ("true", "false"):
        engine.spark.conf.set(SETTING, setting)
        publish(engine, pages, transform=f"tests.steps:{step}")
        assert read(engine.target).sort_by("id").to_pylist() == expected.to_pylist()


def test_transform_of_some_columns_must_keep_the_rows(engine, pages):
    with pytest.raises(JobError, match="one row for each that it gets"):
        publish(engine, pages, transform="tests.steps:url_size_of_some", read_columns=("url",))
    assert not list(Path(engine.target).glob("_versions/*"))


def test_values_that_are_smaller_on_disk_get_fewer_tasks(engine, monkeypatch):
    monkeypatch.setattr("lance_late_fetch.spark.tasks.sizing._SMALLEST_TASK_BYTES", 1)
    monkeypatch.setattr("lance_late_fetch.spark.tasks.sizing._LARGEST_TASK_BYTES", 1_000_000)
    chance = random.Random(0)
    columns = {
        "incompressible": [chance.randbytes(50_000) for _ in range(150)],
        "compressible": [chance.randbytes(100) * 500 for _ in range(150)],
    }
    files = {}
    for name, values in columns.items():
        target = f"{engine.target}-{name}"
        engine.run("SELECT * FROM t", {"t": engine.table(pa.table({"v": values}))}, target=target)
        files[name] = len(lance.dataset(target).get_fragments())
    assert files == {"incompressible": 8, "compressible": 2}
