"""DataFrame jobs, transforms, checks and Parquet."""

import os
from pathlib import Path

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lance_late_fetch
from lance_late_fetch import Checks
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.statistics import Statistics
from lance_late_fetch.spark.sources.file_sources import FileSources
from lance_late_fetch.spark.sources.inputs import Sources, open_inputs
from lance_late_fetch.spark.sources.parquet import list_parquet
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.files import Parquet
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from tests.support.engine import page, read, rows
from tests.support.manual import examples

ALL = "SELECT * FROM t"


@pytest.fixture
def crawl(engine):
    count = 300
    data = {
        "id": range(count),
        "ds": ["ab"[n % 2] for n in range(count)],
        "html": pa.array([page(n % 10) for n in range(count)], pa.large_string()),
    }
    table = engine.table(pa.table(data), max_rows_per_file=70)
    table.delete("id = 4")
    return {"t": table}


def test_dataframe_job_is_late_and_its_actions_see_the_rows(engine, crawl):
    receipt = engine.run(None, crawl, job="tests.steps:dedupe", parameters={"ds": "a"})
    result = read(engine.target)
    assert receipt.late_columns == ["t.html"]
    assert sorted(result["html"].to_pylist()) == [page(n) for n in range(0, 10, 2)]
    assert all(row["html"] == page(row["id"] % 10) and row["seen"] == 149 for row in result.to_pylist())
    assert result.schema.field("html").type == pa.large_string()


def test_what_a_job_has_cached_is_what_it_publishes(engine, crawl):
    engine.run(None, crawl, job="tests.steps:cached_sample")
    result = read(engine.target)
    assert min(result["tag"].to_pylist()) == result["seen"][0].as_py()
    assert result.schema.field("html").type == pa.large_string()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"job": "no_such_module:f"}, "Cannot load no_such_module:f.*py_files"),
        ({"job": "tests.steps:dedupe"}, "(?s)with the keywords t, failed.*missing 1 required"),
        ({"job": "tests.steps:forgets_to_return"}, "returned a NoneType"),
        (
            {"job": "tests.steps:broken_job"},
            '(?s)failed: AnalysisException: .*`nope` cannot.*steps.py", line',
        ),
        ({"transform": "tests.steps:nope"}, "Cannot load tests.steps:nope"),
        ({"transform": "tests.steps:all_null"}, "no value for column 'n'.*output_schema"),
        (
            {"transform": "tests.steps:declared"},
            "declared, on .* does not fit its output schema. Column 'id'",
        ),
        (
            {"transform": "tests.steps:fails_on_17"},
            r'(?s)tests.steps:fails_on_17, on \d+ source rows \(id .*fragment 0 row.*ZeroDivisionError.*steps.py", line',
        ),
    ],
    ids=str,
)
def test_users_code_that_fails(engine, crawl, options, message):
    with pytest.raises(JobError, match=message):
        engine.run(None if "job" in options else ALL, crawl, **options)
    assert not Path(engine.target, "_versions").exists()


def test_transform_adds_and_drops_rows_and_columns(engine, crawl):
    receipt = engine.run(ALL, crawl, transform="tests.steps:words")
    expected = [{"id": n, "ds": "a", "size": len(page(n % 10))} for n in range(0, 300, 2) if n != 4] * 2
    assert rows(read(engine.target)) == sorted(map(repr, expected))
    assert (receipt.rows, receipt.late_columns) == (298, ["t.html"])


def test_transform_is_cast_to_its_declared_schema(engine, crawl):
    engine.run("SELECT id FROM t WHERE id < 3 ORDER BY id DESC", crawl, transform="tests.steps:declared")
    assert read(engine.target).to_pydict() == {"id": [2, 1, 0], "v": [[0.5, 2], [0.5, 1], [0.5, 0]]}
    assert read(engine.target).schema.types == [pa.int8(), pa.list_(pa.float32(), 2)]


def test_transform_of_no_rows_and_of_blobs(engine):
    table = engine.table(
        pa.table(
            [["a"], lance.blob_array([b"x"])],
            schema=pa.schema([("html", pa.string()), lance.blob_field("b")]),
        )
    )
    for sql in (f"{ALL} WHERE html = ''", ALL):
        engine.run(sql, {"t": table}, transform="tests.steps:size")
    assert lance.dataset(engine.target).schema.field("b").type == table.schema.field("b").type
    assert read(engine.target).to_pylist() == [{"html": "a", "b": b"x", "size": 1}]


def test_class_is_set_up_once_per_worker(engine, crawl):
    engine.spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "10")
    engine.run(ALL, crawl, transform="tests.steps:Model")
    models = read(engine.target)["model"].unique().to_pylist()
    assert len(models) == len({name.split()[0] for name in models}) <= 2
    assert str(os.getpid()) not in {name.split()[0] for name in models}
    assert len(lance.dataset(engine.target).get_fragments()) == 2


DOUBLED = "SELECT t.* FROM t LEFT JOIN (SELECT explode(array(7, 7, 7)) ref) ON id = ref"


@pytest.mark.parametrize(
    ("sql", "checks", "message"),
    [
        (ALL, Checks(min_rows="300"), "has 299 rows, fewer than 300"),
        (ALL, Checks(max_rows=298), "has 299 rows, more than 298"),
        (DOUBLED, Checks(unique=["ID", "ds"]), r"1 values of \(ID, ds\) repeat; id=7, ds='b' 3 times"),
        (ALL, Checks(unique="html"), r"10 values of \(html\) repeat; id=\d+ 30 times"),
        (
            "SELECT id, nullif(html, :p) html FROM t",
            Checks(not_null=["html"]),
            r"html is null in 30 rows; id=\d*3;",
        ),
        (DOUBLED, Checks(max_fanout=2), "one row of t gives 3 rows, more than 2: id=7 gives 3"),
        (
            ALL,
            Checks(predicates=["nullif(id, 5) < 299 AND length(html) > 0"]),
            "is not true in 2 rows; id=5; id=299",
        ),
        (ALL, Checks(predicates=["nope > 0"]), "`nope` cannot be resolved"),
        (ALL, Checks(predicates=["html IN (SELECT html FROM t)"]), "check would shuffle"),
        ("SELECT id + 1 AS id FROM t", Checks(max_fanout=1), "Keep one of its columns"),
        (ALL, Checks(unique=["idd"]), "Did you mean 'id'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_failed_check_publishes_nothing(engine, crawl, sql, checks, message):
    lance.write_dataset(read(crawl["t"])[:1], engine.target)
    before = sorted(path for path in Path(engine.target).rglob("*") if path.is_file())
    with pytest.raises(JobError, match=message):
        engine.run(sql, crawl, parameters={"p": page(3)} if ":p" in sql else {}, checks=checks)
    after = sorted(path for path in Path(engine.target).rglob("*") if path.is_file())
    assert [path for path in after if path.parent.name != "failed"] == before


def test_checks_see_the_rows_after_the_transform(engine, crawl):
    checks = Checks(max_rows=297, unique=["id"], max_fanout=0.9, predicates=["size > 0"])
    with pytest.raises(
        JobError, match=r"(?s)298 rows, more than 297.*299 rows of t give 298.*149 values of \(id\)"
    ):
        engine.run(ALL, crawl, transform="tests.steps:words", checks=checks)


def test_checks_that_pass_shuffle_no_heavy_value(engine):
    pages = [os.urandom(20_000).hex() for _ in range(100)]
    source = {"t": engine.table(pa.table({"id": range(100), "html": pages}))}
    checks = Checks(1, 100, ["html"], ["html"], 1, ["html NOT LIKE '%z%'", "id IN (SELECT id FROM t)"])
    receipt = engine.run(ALL, source, checks=checks)
    assert receipt.shuffle_bytes < receipt.fetched_bytes / 100
    assert read(engine.target)["html"].to_pylist() == pages


@pytest.fixture
def labels(engine):
    folder = engine.folder / "my labels.parquet"
    pq.write_to_dataset(
        pa.table({"id": [1, 2], "lang": ["en", "d e"], "tags": [["x"], []]}), folder, ["lang"]
    )
    return Parquet(str(folder))


def test_retry_reads_the_parquet_files_of_the_first_try(engine, crawl, labels):
    def attempt(run_key, **options):
        sources = crawl | {"labels": labels}
        return engine.run(
            None, sources, job="tests.steps:with_labels", attempt=Attempt(run_key=run_key), **options
        )

    for run_key in ("retried", "spoiled"):
        with pytest.raises(JobError, match="min_rows"):
            attempt(run_key, checks=Checks(min_rows=9))
    pq.write_table(pa.table({"id": [3], "tags": [["y"]]}), f"{labels.uri}/lang=en/later.parquet")
    receipt = attempt("retried")
    assert (receipt.sources["labels"]["files"], receipt.late_columns) == (2, ["t.html"])
    assert read(engine.target).select(["id", "lang"]).to_pydict() == {"id": [1, 2], "lang": ["en", "d e"]}
    assert "labels.parquet@" in receipt.summary()
    next(Path(labels.uri).glob("lang=d*/*")).unlink()
    with pytest.raises(JobError, match="have changed or gone since this run's first try"):
        attempt("spoiled")
    assert attempt("cleared").sources["labels"]["files_hash"] != receipt.sources["labels"]["files_hash"]


def test_explain_shows_joins_and_a_parquet_scan_that_is_not_vectorised(engine, crawl, labels):
    sql, nested = (
        "SELECT * FROM t JOIN labels USING (id)",
        "spark.sql.parquet.enableNestedColumnVectorizedReader",
    )
    explanation = engine.explain(sql, labels=labels, **crawl)
    assert (explanation.joins, explanation.warnings) == (["BroadcastHashJoin"], [])
    engine.spark.conf.set(nested, "false")
    assert (
        f"column 'tags' is nested, and {nested} is false"
        in engine.explain(sql, labels=labels, **crawl).warnings[0]
    )


@pytest.mark.parametrize(("given", "expected"), [(None, "83"), ("7", "7")])
def test_parquet_batches_suit_the_row_width(engine, given, expected):
    setting, path = "spark.sql.parquet.columnarReaderBatchSize", engine.folder / "wide.parquet"
    pq.write_table(pa.table({"v": [os.urandom(100_000) for _ in range(20)]}), path)
    if given:
        engine.spark.conf.set(setting, given)
    query = Query({"wide": Parquet(str(path))}, "SELECT * FROM wide")
    files = FileSources({"wide": list_parquet(engine.spark, Parquet(str(path)))})
    open_inputs(engine.spark, query, Sources(Credentials(), files, Statistics()), None)
    assert engine.spark.conf.get(setting) == expected


def test_missing_parquet(engine):
    with pytest.raises(JobError, match="Cannot read Parquet at /no/such.parquet"):
        engine.explain("SELECT * FROM p", p=Parquet("/no/such.parquet"))


def test_library_reads_fetches_and_publishes(engine, crawl):
    table = lance_late_fetch.read(engine.spark, crawl["t"].uri, version="2", with_address=True)
    assert table.where("id = 71").select("_fragid", "_rowaddr").first() == (1, 2**32 + 1)
    best = lance_late_fetch.fetch(table.where("id IN (3, 5)").repartition("ds").select("id", "html"))
    assert sorted(best.collect()) == [(3, page(3)), (5, page(5))]

    addresses = engine.spark.createDataFrame([(2**32 + 1,), (5,), (5,), (None,)], "_rowaddr long")
    fetched = lance_late_fetch.fetch(addresses, table=table, columns=["html"])
    assert sorted(fetched.collect(), key=str) == sorted(
        [(2**32 + 1, page(1)), (5, page(5)), (5, page(5)), (None, None)],
        key=lambda r: f"Row(_rowaddr={r[0]},",
    )
    with pytest.raises(Exception, match="has no row at some address"):
        lance_late_fetch.fetch(engine.spark.createDataFrame([(4,)], "_rowaddr long"), table=table).collect()

    receipt = lance_late_fetch.publish(
        table.drop("_rowaddr").where("ds = 'b'"), engine.target, replace_partition={"ds": "b"}
    )
    assert (receipt.rows, len(receipt.late_columns)) == (150, 1)
    assert set(read(engine.target)["_fragid"].to_pylist()) == {0, 1, 2, 3, 4}


def test_actions_never_see_a_rounded_value(engine):
    data = {
        "id": [1, 2],
        "at": pa.array([1000, 1001], pa.timestamp("ns", "UTC")),
        "clock": pa.array([1, 2], pa.time32("s")),
    }
    table = lance_late_fetch.read(engine.spark, engine.table(pa.table(data)).uri)
    assert table.count() == 2
    assert table.where("id = 1").selectExpr("unix_micros(at)").first()[0] == 1
    for column in ("at", "clock"):
        with pytest.raises(Exception, match=rf"Spark cannot hold \w+\.{column}"):
            table.select(column).collect()
    lance_late_fetch.publish(table.orderBy("at"), engine.target, overwrite=True)
    assert read(engine.target) == pa.table(data)


def test_manuals_example(engine, crawl, monkeypatch):
    Path(crawl["t"].uri).rename(engine.folder / "crawl.lance")
    monkeypatch.chdir(engine.folder)
    names = {"spark": engine.spark}
    exec(examples("docs/library.md", "python")[1], names)
    assert names["receipt"].rows == len(names["pages"]) == 10
    assert sorted(names["two"]) == [(0, page(0)), (3, page(3))]


def test_spark_whose_plans_cannot_be_read_is_named(engine, crawl, monkeypatch):
    monkeypatch.setattr(
        "lance_late_fetch.catalyst.statement.prepared", lambda frame: frame._jdf.renamedMethod()
    )
    with pytest.raises(
        JobError, match=f"cannot read the plans of Spark {engine.spark.version}.* tested on 3.5, 4.0, "
    ):
        engine.explain(ALL, **crawl)
