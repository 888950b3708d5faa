"""Tables that have been changed for months, and names that people give to columns."""

import lance
import pyarrow as pa
import pytest

from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store
from tests.support.engine import page, read, rows

SHUFFLE_ALL = "SELECT * FROM t DISTRIBUTE BY id"


def pages(count=10):
    return pa.table({"id": range(count), "html": [page(n) for n in range(count)]})


@pytest.mark.parametrize("stable", [False, True])
def test_deleted_rows_do_not_shift_the_others(engine, stable):
    table = engine.table(pages(), enable_stable_row_ids=stable)
    table.delete("id IN (1, 2)")
    assert engine.result("SELECT html FROM t WHERE id IN (3, 5)", t=table)["html"].to_pylist() == [
        page(3),
        page(5),
    ]
    assert engine.receipt.late_columns == ["t.html"]


def test_stable_row_ids_after_an_update_and_a_compaction(engine):
    table = engine.table(pages(), enable_stable_row_ids=True, max_rows_per_file=4)
    table.delete("id IN (1, 2)")
    table.update({"html": f"'{page(33)}'"}, "id = 3")
    table.optimize.compact_files()
    result = engine.result("SELECT html FROM t WHERE id IN (3, 5) ORDER BY id", t=table)
    assert result["html"].to_pylist() == [page(33), page(5)]


def test_join_repeats_addresses_and_leaves_one_null(engine):
    wanted = engine.table(pa.table({"n": range(5), "id": [7, 2, 2, 9, 404]}))
    sql = "SELECT html FROM wanted LEFT JOIN t USING (id) ORDER BY n"
    result = engine.result(sql, t=engine.table(pages(), max_rows_per_file=4), wanted=wanted)
    assert result["html"].to_pylist() == [page(7), page(2), page(2), page(9), None]


@pytest.mark.parametrize("version", ["2.0", "2.1", "2.2"])
def test_altered_table_of_each_file_version(engine, version):
    table = engine.table(
        pages(30).append_column("old", [range(30)]), max_rows_per_file=10, data_storage_version=version
    )
    table.add_columns({"copy": "concat(html, '!')"})
    table.add_columns(pa.field("never_written", pa.large_string()))
    table.drop_columns(["old"])
    table.alter_columns({"path": "html", "name": "body"})
    table.delete("id BETWEEN 10 AND 19 OR id = 3")
    table.merge_insert("id").when_matched_update_all().execute(
        pa.table({"id": [4, 25], "body": [page(44), None]})
    )
    assert rows(engine.result(SHUFFLE_ALL, t=table)) == rows(read(table))
    assert engine.receipt.late_columns == ["t.body", "t.copy"]


def test_empty_and_wholly_deleted_tables(engine):
    emptied = engine.table(pages())
    emptied.delete("true")
    for table in (engine.table(pages().slice(0, 0)), emptied):
        assert engine.result(SHUFFLE_ALL, t=table).num_rows == 0
        assert engine.dataset.schema == table.schema


def test_odd_column_names(engine):
    names = ["my page", "x-y", "Id", "select", "网页", "it's", 'a"b', "1st", "c0", "position"]
    table = engine.table(
        pa.table({name: [page(n, 300 if i % 2 else 1) for n in range(6)] for i, name in enumerate(names)})
    )
    conditions = " AND ".join(f"`{name}` > '' AND md5(`{name}`) != ''" for name in names)
    assert engine.result(f"SELECT * FROM `网 t` WHERE {conditions} ORDER BY id", **{"网 t": table}) == read(
        table
    )
    assert len(engine.explain(f"SELECT * FROM t WHERE {conditions}", t=table).scans[0].filters) == len(names)


def test_names_that_differ_only_by_case(engine):
    table = engine.table(pa.table({"id": [1], "page": [page(1)], "PAGE": [page(2)]}))
    assert engine.result(SHUFFLE_ALL, t=table) == read(table)


def test_column_with_a_backtick_is_refused_by_name(engine):
    table = engine.table(pa.table({"id": [1], "a`b": [page(1)]}))
    with pytest.raises(JobError, match="cannot read t.a`b, whose name has a backtick"):
        engine.result("SELECT `a``b` AS fine FROM t", t=table)
    assert engine.result("SELECT id FROM t", t=table).num_rows == 1


def test_heavy_columns_are_found(tmp_path):
    count = 3000
    data = {
        "short": ["x" * 20] * count,
        "compressible": ["x" * 5000] * count,
        "rarely_huge": [bytes(range(256)) * 20_000 if n == 1234 else b"x" for n in range(count)],
        "newer_rows_only": [page(n, 2000) if n >= 2500 else None for n in range(count)],
        "short_list": [[1, 2]] * count,
        "long_list": [list(range(n, n + 200)) for n in range(count)],
    }
    location = Store.at(lance.write_dataset(pa.table(data), tmp_path / "t", max_rows_per_file=500).uri)
    columns = Source("t", Table(pin_version(location), location)).columns
    assert [name for name in data if not columns[name].is_heavy] == ["short", "short_list"]


@pytest.mark.parametrize("condition", ["true", "id % 3 = 0", "id >= 40", "id = 77"])
def test_fragment_that_is_scanned_in_pieces_gives_each_row_once(engine, monkeypatch, condition):
    monkeypatch.setattr("lance_late_fetch.spark.sources.scans._SMALLEST_PIECE_BYTES", 1)
    monkeypatch.setattr("lance_late_fetch.spark.tasks.sizing._SMALLEST_TASK_BYTES", 1)
    table = engine.table(pages(100))
    table.create_scalar_index("id", "BTREE")
    table.delete("id % 7 = 1")
    sql = f"SELECT id, md5(html) h FROM t WHERE {condition}"
    assert rows(engine.result(sql, t=table)) == rows(engine.eager(sql, t=table))


def test_fragment_with_most_hits_is_split_into_contiguous_ranges(engine, monkeypatch):
    monkeypatch.setattr("lance_late_fetch.spark.tasks.sizing._SMALLEST_TASK_BYTES", 1)
    monkeypatch.setattr("lance_late_fetch.spark.tasks.sizing._LARGEST_TASK_BYTES", 35_000)
    engine.result(
        "SELECT * FROM t WHERE id < 1000 OR id % 40 = 0", t=engine.table(pages(5000), max_rows_per_file=1000)
    )
    written = [fragment.to_table()["id"].to_pylist() for fragment in engine.dataset.get_fragments()]
    assert [number for ids in written for number in ids] == [
        n for n in range(5000) if n < 1000 or n % 40 == 0
    ]
    assert len(written) >= 4
    assert max(map(len, written)) < 1.1 * min(map(len, written))
