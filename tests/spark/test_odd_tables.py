"""Old and odd tables give exact results, or a refusal."""

import hashlib
import math
import os

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
import pytest
from lance.arrow import bfloat16_array

from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.files import Parquet
from tests.support.engine import page, read, rows
from tests.support.fixtures import unpacked

ALL = "SELECT * FROM t"


@pytest.mark.parametrize(("release", "expected"), [("10.0.0", 42), ("0.20.0", 50)])
def test_index_that_an_old_release_has_damaged_hides_no_row(engine, tmp_path, monkeypatch, release, expected):
    table, sql = (
        lance.dataset(unpacked(f"pylance-{release}", tmp_path / "t")),
        "SELECT * FROM t WHERE ds = 'd1'",
    )
    assert table.count_rows("ds = 'd1'") < expected
    assert engine.result(sql, t=table).num_rows == expected
    (warning,) = engine.explain(sql, t=table).warnings
    assert ("The index ds_idx of t is not used" in warning, "trust_indexes=['ds_idx']" in warning) == (
        True,
        True,
    )
    monkeypatch.setattr("lance_late_fetch.spark.sources.scans._SMALLEST_PIECE_BYTES", 1)
    assert engine.result(sql, t=table).num_rows == expected


def test_only_an_index_that_is_trusted_is_used(engine, tmp_path):
    table, sql = lance.dataset(unpacked("pylance-10.0.0", tmp_path / "t")), "SELECT * FROM t WHERE ds = 'd1'"
    table.create_scalar_index("id", "BTREE")
    assert engine.run(sql, {"t": table}, trust_indexes=("id_idx",)).rows == 42
    assert engine.run(sql, {"t": table}, trust_indexes=("T.ds_idx",)).rows == table.count_rows("ds = 'd1'")
    assert engine.explain(sql, trust_indexes=("ds_idx",), t=table).warnings == []
    with pytest.raises(JobError, match="Did you mean 'ds_idx'"):
        engine.explain(sql, trust_indexes=("ds_index",), t=table)


@pytest.mark.parametrize(
    ("version", "value"),
    [
        *(
            ("0.1", v)
            for v in ("int(NULL)", "if(id = 0, NULL, array(1))", "''", "array(int(NULL))", "boolean(NULL)")
        ),
        *(("2.0", v) for v in ("if(id = 0, NULL, struct(id))", "array(if(id = 0, NULL, struct(id)))")),
    ],
)
def test_target_refuses_a_value_that_its_file_version_cannot_hold(engine, version, value):
    source, sql = engine.table(pa.table({"id": [0, 1]})), f"SELECT {value} AS v FROM t"
    lance.write_dataset(
        engine.result(sql, t=source).schema.empty_table(), engine.target, data_storage_version=version
    )
    with pytest.raises(JobError, match=f"Column 'v' has a value .* file version {version}"):
        engine.run(sql, {"t": source})
    assert lance.dataset(engine.target).version == 1


def test_file_version_0_1_is_read_and_written(engine):
    data = pa.table(
        {
            "id": range(30),
            "tags": [["x"] * (n % 3) for n in range(30)],
            "html": [page(n % 10) for n in range(30)],
        }
    )
    source = engine.table(data, data_storage_version="0.1", max_rows_per_file=12, max_rows_per_group=4)
    source.delete("id IN (0, 13)")
    sql = "SELECT min(id) id, md5(html) h, sha2(html, 256) s, min_by(html, id) html FROM t WHERE id != 1 GROUP BY 2, 3"
    result = engine.result(sql, t=source)
    assert rows(result) == rows(engine.eager(sql, t=source))
    assert result["h"][0].as_py() == hashlib.md5(result["html"][0].as_py().encode()).hexdigest()
    lance.write_dataset(data[:1], engine.target, data_storage_version="0.1")
    engine.run(ALL, {"t": source})
    assert (read(engine.target), lance.dataset(engine.target).data_storage_version) == (read(source), "0.1")


def test_two_fragments_with_one_id_are_refused(engine, tmp_path):
    table = engine.table(pa.table({"id": range(3)}), max_rows_per_file=1)
    (manifest,) = (tmp_path / table.uri / "_versions").glob("*.manifest")
    # Field 1 of a fragment is its id, and field 2 its first file. Today's Lance writes no such manifest.
    manifest.write_bytes(manifest.read_bytes().replace(b"\x08\x02\x12", b"\x08\x01\x12"))
    assert [fragment.fragment_id for fragment in lance.dataset(table.uri).get_fragments()] == [0, 1, 1]
    with pytest.raises(JobError, match="2 fragments .* have the id 1"):
        engine.result(ALL, t=table)
    with pytest.raises(JobError, match="2 fragments .* have the id 1"):
        engine.run(ALL, {"t": engine.table(pa.table({"id": [7]}))}, target=table.uri)


def test_bfloat16_is_a_number(engine):
    values = bfloat16_array([1, 2, -1, 0.5, -0.0, 3])
    table = engine.table(pa.table({"v": pa.FixedSizeListArray.from_arrays(values, 3)}))
    result = engine.result("SELECT array_max(v) AS top, v FROM t", t=table)
    assert (result["top"].to_pylist(), result.schema.field("v").type) == (
        [2.0, 3.0],
        table.schema.field("v").type,
    )
    assert result["v"].chunk(0).values.storage == values.storage
    engine.run("SELECT transform(v, x -> x * 2F) AS v FROM t", {"t": table}, target=table.uri)
    with pytest.raises(JobError, match="would be rounded"):
        engine.run(
            "SELECT array(0.1F, 1F, 1F) AS v FROM t",
            {"t": engine.table(pa.table({"n": [1]}))},
            target=table.uri,
        )


@pytest.mark.parametrize(
    "kind",
    [pa.duration("ms"), pa.duration("s"), pa.timestamp("ms"), pa.list_(pa.timestamp("s", "UTC"))],
    ids=str,
)
def test_time_that_stands_for_never_passes_through(engine, kind):
    numbers = [2**63 - 1, 5, None]
    values = (
        pa.array([numbers], pa.list_(pa.int64())).cast(kind)
        if pa.types.is_list(kind)
        else pa.array(numbers).cast(kind)
    )
    table = engine.table(pa.table({"id": range(len(values)), "ttl": values}))
    assert engine.result("SELECT * FROM t ORDER BY id", t=table)["ttl"].combine_chunks().equals(values)


@pytest.mark.parametrize("sql", ["SELECT DISTINCT v FROM t", "SELECT v FROM t GROUP BY v"])
def test_heavy_key_is_normalised_as_in_spark(engine, sql):
    table = engine.table(pa.table({"v": pa.array([[-0.0] * 100, [0.0] * 100], pa.list_(pa.float32(), 100))}))
    result = engine.result(sql, t=table)
    assert ([math.copysign(1, v[0]) for v in result["v"].to_pylist()], result.schema.types) == (
        [1],
        table.schema.types,
    )


@pytest.mark.parametrize(
    ("sql", "is_kept"),
    [
        (ALL, True),
        ("SELECT html FROM t", True),
        ("SELECT string(id) id, html FROM t", False),
        ("SELECT 1 n FROM t", False),
    ],
)
def test_new_table_keeps_the_schema_metadata_that_still_holds(engine, sql, is_kept):
    table = engine.table(pa.table({"id": [1], "html": [page(1)]}, metadata={"huggingface": '{"info": {}}'}))
    engine.result(sql, t=table)
    assert engine.dataset.schema_metadata == ({"huggingface": '{"info": {}}'} if is_kept else {})


def parquet_folder(folder, **tables):
    for name, data in tables.items():
        (folder / "p.parquet" / name).mkdir(parents=True)
        pq.write_table(pa.table(data), folder / "p.parquet" / name / "part.parquet")
    return Parquet(str(folder / "p.parquet"))


@pytest.mark.parametrize(
    ("names", "values"),
    [
        (["007", "010"], ["007", "010"]),
        (["7", "10"], [7, 10]),
        (["1.10", "2.5"], ["1.10", "2.5"]),
        (["1", "2.5"], ["1", "2.5"]),
        (["1e3", "2.5"], ["1e3", "2.5"]),
    ],
    ids=str,
)
def test_parquet_folder_loses_no_column_and_no_digit(engine, tmp_path, names, values):
    first, later = (f"shard={name}" for name in names)
    source = parquet_folder(tmp_path, **{first: {"id": [1]}, later: {"id": [2], "extra": ["x"]}})
    assert engine.result("SELECT id, extra, shard FROM t ORDER BY id", t=source).to_pydict() == {
        "id": [1, 2],
        "extra": [None, "x"],
        "shard": values,
    }


@pytest.mark.parametrize(
    "odd", [pa.array([1], pa.timestamp("ns")), pa.array([[1]], pa.list_(pa.time64("ns"))), ["text"]], ids=str
)
def test_parquet_column_that_spark_cannot_read_matters_only_if_it_is_used(engine, tmp_path, odd):
    source = parquet_folder(
        tmp_path, **{"n=01": {"id": [1], "odd": odd}, "n=02": {"id": [2], "odd": [1.5], "more": [3]}}
    )
    assert engine.result("SELECT id, more, n FROM t ORDER BY id", t=source).to_pydict() == {
        "id": [1, 2],
        "more": [None, 3],
        "n": ["01", "02"],
    }
    with pytest.raises(JobError, match="cannot read column odd"):
        engine.result(ALL, t=source)


def test_folder_above_a_parquet_source_is_no_partition(engine, tmp_path):
    (tmp_path / "hour=07").mkdir()
    source = parquet_folder(tmp_path / "hour=07", **{"n=1": {"hour": [7]}})
    assert engine.result("SELECT hour FROM t", t=source).to_pydict() == {"hour": [7]}


def test_parquet_files_of_different_widths(engine, tmp_path):
    if pyspark.__version__ < "4":
        pytest.skip("Spark 3.5 cannot widen a Parquet column")
    first, later = (
        {"id": pa.array([1], pa.int32()), "s": [{"a": 1}]},
        {"id": [2**40], "s": [{"a": 2, "b": 3}]},
    )
    source = parquet_folder(tmp_path, **{"n=1": first, "n=2": later})
    assert engine.result("SELECT id, s.b FROM t ORDER BY id", t=source).to_pydict() == {
        "id": [1, 2**40],
        "b": [None, 3],
    }


@pytest.mark.parametrize("subfolder", ["k=1", "more"])
def test_parquet_folder_of_which_spark_would_drop_files_is_refused(engine, tmp_path, subfolder):
    source = parquet_folder(tmp_path, **{subfolder: {"id": [1]}})
    pq.write_table(pa.table({"id": [2]}), f"{source.uri}/top.parquet")
    with pytest.raises(JobError, match="would leave out 1 file,"):
        engine.result("SELECT id FROM t", t=source)


def test_partition_that_is_empty_or_null(engine):
    source = {"t": engine.table(pa.table({"id": range(4), "lang": ["", None, "None", "en"]}))}
    for _ in range(2):
        for lang in ("", None, "None"):
            receipt = engine.run(
                "SELECT * FROM t WHERE lang <=> :lang",
                source,
                parameters={"lang": lang},
                partition={"lang": lang},
            )
            assert (receipt.rows, receipt.partition) == (1, {"lang": lang})
    assert read(engine.target).sort_by("id")["lang"].to_pylist() == ["", None, "None"]
    engine.run("SELECT id FROM t WHERE id = 3", source, partition={"lang": None})
    assert read(engine.target).sort_by("id").to_pydict() == {"id": [0, 2, 3], "lang": ["", "None", None]}


@pytest.mark.parametrize("name", ["out.parquet", "OUT.CSV"])
def test_target_that_is_named_like_another_format(engine, tmp_path, name):
    source = {"t": engine.table(pa.table({"id": [1]}))}
    with pytest.raises(JobError, match="writes only Lance tables"):
        engine.run(ALL, source, target=str(tmp_path / name))
    assert not (tmp_path / name).exists()
    lance.write_dataset(pa.table({"id": [0]}), tmp_path / name)  # as an earlier release may have made it
    assert engine.run(ALL, source, target=str(tmp_path / name)).rows == 1


def test_heavy_values_at_the_end_of_a_fragment_are_late(engine):
    values = [None] * 100_000 + [os.urandom(20_000) for _ in range(200)]
    engine.result(
        "SELECT * FROM t ORDER BY xxhash64(id, 42)",
        t=engine.table(pa.table({"id": range(len(values)), "v": values})),
    )
    assert engine.receipt.late_columns == ["t.v"]
    assert engine.receipt.shuffle_bytes < 4_000_000 <= engine.receipt.fetched_bytes
