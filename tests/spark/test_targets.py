"""What a run does to its target, and what it refuses to do."""

import logging
from datetime import UTC, date, datetime

import lance
import pyarrow as pa
import pytest

from lance_late_fetch.errors import JobError
from lance_late_fetch.spark.tasks.workers import WriteTask
from lance_late_fetch.spec.pin import Pin
from tests.support.engine import page, read

DAY = "SELECT * FROM t WHERE ds = :ds"


@pytest.fixture
def days(engine):
    return {
        "t": engine.table(
            pa.table({"id": range(6), "ds": list("aabbcc"), "html": [page(n) for n in range(6)]})
        )
    }


def publish_day(engine, days, ds, sql=DAY, **options):
    return engine.run(sql, days, parameters={"ds": ds}, partition={"ds": ds}, **options)


def ids(engine):
    return sorted(read(engine.target)["id"].to_pylist())


def test_second_run_leaves_one_copy_and_other_days_whole(engine, days):
    for ds in "aba":
        receipt = publish_day(engine, days, ds)
    assert ids(engine) == [0, 1, 2, 3]
    assert (receipt.rows, receipt.target_version, receipt.late_columns) == (2, 3, ["t.html"])
    assert receipt.sources["t"]["version"] == 1
    assert receipt.shuffle_bytes < receipt.fetched_bytes


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT nope FROM t", "`nope` cannot be resolved"),
        ("SELECT * FROM other", "`other` cannot be found"),
        ("SELEC * FROM t", "Syntax error at or near 'SELEC'"),
        ("SELECT * FROM t; SELECT 1", "Syntax error"),
        ("DROP VIEW t", "not a query"),
        ("WITH c AS (SELECT 1) INSERT OVERWRITE DIRECTORY 'x' USING csv SELECT * FROM c;", "not a query"),
        ("SELECT * FROM t WHERE id = :unbound", "unbound"),
        ("SELECT id, html AS id FROM t", "two columns named 'id'"),
        ("SELECT id, id AS ID FROM t", "both match 'id'"),
        ("SELECT id AS `a.b` FROM t", "cannot store a column named 'a.b'"),
        ("SELECT * FROM t", r"row with \{'ds': 'b'\}, outside the partition"),
        ("SELECT id, NULL AS ds FROM t", "outside the partition"),
        ("SELECT * FROM t WHERE id < 0", "would remove 2 rows .* allow_empty"),
        ("SELECT html AS id FROM t", "'id' is string in the result but int64"),
        ("SELECT id, 1 AS extra FROM t", "no column 'extra'. Set merge_schema"),
        ("SELECT array(string(X'ff'))[0] AS html FROM t", "'html' has text that is not UTF-8"),
        ("SELECT id DIV (id - id) AS id FROM t", "DIVIDE_BY_ZERO"),
    ],
)
def test_bad_input_names_the_cause_and_changes_nothing(engine, days, sql, message):
    before = lance.write_dataset(read(days["t"]), engine.target)
    with pytest.raises(JobError, match=message) as failure:
        publish_day(engine, days, "a", sql)
    assert len(str(failure.value)) < 600
    assert lance.dataset(engine.target).version == before.version


def test_missing_table_and_version(engine, days):
    with pytest.raises(JobError, match="no Lance table at /no/such"):
        engine.run(DAY, {"t": Pin("/no/such", 1)})
    with pytest.raises(JobError, match="no version 9: the latest is 1"):
        engine.run(DAY, {"t": Pin(days["t"].uri, 9)})


def test_failed_first_run_does_not_block_the_corrected_one(engine, days):
    with pytest.raises(JobError, match="outside the partition"):
        publish_day(engine, days, "a", "SELECT string(id) id, ds FROM t")
    publish_day(engine, days, "a")
    assert ids(engine) == [0, 1]


def test_empty_result(engine, days):
    assert publish_day(engine, days, "z").rows == 0
    assert lance.dataset(engine.target).schema == days["t"].schema
    publish_day(engine, days, "a")
    publish_day(engine, days, "b")
    publish_day(engine, days, "a", f"{DAY} AND false", allow_empty=True)
    assert ids(engine) == [2, 3]


@pytest.mark.parametrize(
    "sql",
    [
        "\ufeff-- the day's rows\r\nselect *\r\nFROM T\r\nwhere DS = :ds;\r\n",
        "/* a; b */ SELECT * FROM t WHERE ds = :ds ; ; -- done; really\n/* end */\n",
        "SELECT * FROM t WHERE ds = :ds AND html != ';--'",
        "\tSELECT\u00a0* FROM t WHERE ds = :ds -- no newline",
    ],
)
def test_sql_as_people_save_it(engine, days, sql):
    assert publish_day(engine, days, "a", sql).rows == 2


def test_columns_match_by_name_and_may_widen(engine, caplog):
    schema = pa.schema(
        [
            ("a", pa.large_string()),
            ("b", pa.string()),
            ("c", pa.string()),
            ("n", pa.int64()),
            ("rest", pa.int8()),
        ]
    )
    lance.write_dataset(schema.empty_table(), engine.target)
    source = engine.table(
        pa.table(
            {"c": ["c"], "A": ["a"], "b": pa.array(["b"], pa.large_string()), "n": pa.array([1], pa.int32())}
        )
    )
    with caplog.at_level(logging.WARNING):
        engine.run("SELECT * FROM t", {"t": source})
    assert read(engine.target) == pa.table([["a"], ["b"], ["c"], [1], [None]], schema=schema)
    assert "lacks the target's column 'rest', so it is null" in caplog.text


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (pa.field("v", pa.int32()), "1L", "could lose data"),
        (pa.field("v", pa.float32()), "0.1D", "could lose data"),
        (pa.field("v", pa.timestamp("us")), "TIMESTAMP '2026-01-01'", "could lose data"),
        (pa.field("v", pa.float16()), "0.1F", "would be rounded"),
        (pa.field("v", pa.uint8()), "-1S", "uint8 cannot hold"),
        (pa.field("v", pa.timestamp("s", "UTC")), "TIMESTAMP '2026-01-01 00:00:00.5'", "cannot hold"),
        (pa.field("v", pa.list_(pa.float32(), 3)), "array(1F, 2F)", "cannot hold"),
        (pa.field("v", pa.int32(), nullable=False), "nullif(1, 1)", "has a null"),
    ],
)
def test_nothing_is_rounded_into_the_target(engine, days, field, value, message):
    lance.write_dataset(pa.schema([field]).empty_table(), engine.target)
    with pytest.raises(JobError, match=message):
        engine.run(f"SELECT {value} AS v FROM t", days)


def test_overwrite_after_a_dropped_column_keeps_values_indexes_and_metadata(engine, days):
    target = lance.write_dataset(
        pa.table({"id": [9], "gone": [1], "ds": ["z"], "html": ["old"]}), engine.target
    )
    target.drop_columns(["gone"])
    target.create_scalar_index("ds", "BTREE")
    target.update_metadata({"owner": "crawl team"})
    target.update_schema_metadata({"doc": "pages"})
    engine.run("SELECT * FROM t ORDER BY id", days)
    target = lance.dataset(engine.target)
    assert read(target).to_pydict() == read(days["t"]).to_pydict()
    assert [index.name for index in target.describe_indices()] == ["ds_idx"]
    assert (target.metadata, target.schema_metadata) == ({"owner": "crawl team"}, {"doc": "pages"})
    assert (target.count_rows("ds = 'a'"), target.count_rows("ds = 'z'")) == (2, 0)


def test_merge_schema_adds_a_column(engine, days):
    publish_day(engine, days, "a")
    publish_day(engine, days, "b", "SELECT *, id * 2 AS twice FROM t WHERE ds = :ds", merge_schema=True)
    assert read(engine.target)["twice"].to_pylist() == [None, None, 4, 6]
    with pytest.raises(JobError, match="no partition column 'dss'. Did you mean 'ds'"):
        engine.run("SELECT * FROM t", days, partition={"dss": "a"}, merge_schema=True)


@pytest.mark.parametrize(
    ("kind", "first", "same_as_text", "other"),
    [
        (pa.string(), "o'brien\" OR 1=1 -- \\", "o'brien\" OR 1=1 -- \\", "o"),
        (pa.dictionary(pa.int8(), pa.string()), "en", "en", "EN"),
        (pa.date32(), date(2026, 1, 3), "2026-01-03", "2026-01-04"),
        (
            pa.timestamp("ms", "Asia/Tokyo"),
            datetime(2026, 1, 3, tzinfo=UTC),
            "2026-01-03T08:00:00+08:00",
            "2026-01-04",
        ),
        (pa.timestamp("ns"), datetime(2026, 1, 3, 1), "2026-01-03 01:00:00", "2026-01-03"),
        (pa.uint8(), 7, " 007", "8"),
        (pa.bool_(), True, "True", "false"),
    ],
    ids=str,
)
def test_partition_values_are_values(engine, days, kind, first, same_as_text, other):
    lance.write_dataset(
        pa.schema([("id", pa.int64()), ("my key", kind), ("n", pa.int32())]).empty_table(), engine.target
    )
    for number, partition in enumerate([(first, 1), (other, 1), (first, 2), (same_as_text, "1")]):
        engine.run(
            f"SELECT id FROM t WHERE id = {number}",
            days,
            partition=dict(zip(["My Key", "n"], partition, strict=True)),
        )
    assert ids(engine) == [1, 2, 3]


def test_partition_value_of_the_wrong_type(engine, days):
    with pytest.raises(JobError, match="'soon' is no value of partition column 'id'"):
        engine.run("SELECT * FROM t", days, partition={"id": "soon"})


def test_partition_column_missing_from_the_result_is_added(engine, days):
    engine.run("SELECT id FROM t WHERE id = 1", days, partition={"day": date(2026, 1, 3)})
    assert read(engine.target).to_pylist() == [{"id": 1, "day": date(2026, 1, 3)}]


def test_target_that_is_also_the_source(engine, days):
    uri, sql = days["t"].uri, "SELECT id + 10 AS id, ds, html FROM t WHERE ds = :ds"
    publish_day(engine, days, "a", sql, target=uri)
    publish_day(engine, days, "b", sql, target=uri)
    with pytest.raises(JobError, match="have changed since version 1 was pinned"):
        publish_day(engine, days, "a", sql, target=uri)
    assert sorted(read(uri)["id"].to_pylist()) == [4, 5, 10, 11, 12, 13]


def test_task_that_fails_after_its_first_batch(engine, days, monkeypatch):
    failed = engine.folder / "failed"

    class FailsOnce(WriteTask):
        def __call__(self, batches):
            def interrupted():
                for batch in batches:
                    yield batch
                    if not failed.exists():
                        failed.touch()
                        raise OSError("injected")

            return WriteTask.__call__(self, interrupted())

    monkeypatch.setattr("lance_late_fetch.spark.execution.staging.WriteTask", FailsOnce)
    engine.spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "2")
    engine.run("SELECT * FROM t", days)
    assert failed.exists()
    assert ids(engine) == list(range(6))


def test_executors_find_the_rows_to_replace_in_a_target_of_many_fragments(engine, days, monkeypatch):
    lance.write_dataset(read(days["t"]).take([0, 2, 1, 1, 4, 5]), engine.target, max_rows_per_file=2)
    monkeypatch.setattr("lance_late_fetch.modes.rows.MOST_FRAGMENTS_FOR_THE_DRIVER", 1)
    monkeypatch.setattr("lance_late_fetch.reading.partition.Partition.offsets_in", None)  # on the driver only
    publish_day(engine, days, "a")
    assert ids(engine) == [0, 1, 2, 4, 5]
