"""Values that are copied as stored equal those that Lance decodes and encodes."""

import random
from dataclasses import replace
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from lance_late_fetch.arrow.cast import one_array, same_values
from lance_late_fetch.errors import JobError
from lance_late_fetch.reading.addresses import NO_ROW
from lance_late_fetch.reading.byte_ranges import read_ranges
from lance_late_fetch.reading.page_index import DataFiles, read_pages
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing.splice import column_writer, fsst, source_rows
from lance_late_fetch.writing.splice.source_rows import SourceRows
from tests.support.fuzz_pages import fuzz
from tests.support.splicing import addresses_in, copied_share, copy, text, vectors, with_overlay


def sizes(chance, low, high):
    return [chance.randint(low, high) for _ in range(6_000_000 // (low + high))]


#: Each gives about 3 MB.
COLUMNS = {
    "zstd text": lambda c: pa.array([text(c, n) for n in sizes(c, 0, 90_000)]),
    "zstd large text": lambda c: pa.array([text(c, n) for n in sizes(c, 0, 90_000)], pa.large_string()),
    "zstd bytes": lambda c: pa.array([text(c, n).encode() for n in sizes(c, 0, 90_000)], pa.large_binary()),
    "fsst text": lambda c: pa.array([text(c, n) + "\0😀" * (n % 3) for n in sizes(c, 0, 6000)]),
    "fsst large text": lambda c: pa.array([text(c, n) for n in sizes(c, 0, 6000)], pa.large_string()),
    "bytes": lambda c: pa.array([c.randbytes(n) for n in sizes(c, 0, 6000)]),
    "tensors": lambda c: pa.FixedShapeTensorArray.from_numpy_ndarray(
        np.array(vectors(c, 6000), "f2").reshape(-1, 2, 128)
    ),
    "vectors": lambda c: pa.array(
        [[float("nan"), -0.0] * 64, *vectors(c, 6000)], pa.list_(pa.float32(), 128)
    ),
    "vectors with null items": lambda c: pa.array(
        [[None, *v] for v in vectors(c, 3000, 129)], pa.list_(pa.float64(), 130)
    ),
    "fixed bytes": lambda c: pa.array([c.randbytes(600) for _ in range(5000)], pa.binary(600)),
}
SELECTIONS = {
    "all": lambda c, rows: rows,
    "some": lambda c, rows: rows[np.array([c.random() < 0.5 for _ in rows])],
    "few": lambda c, rows: rows[:: len(rows) // 3],
    "repeated": lambda c, rows: np.repeat(rows, [c.choice([0, 1, 1, 2]) for _ in rows]),
    "often repeated": lambda c, rows: np.repeat(rows[:40], 20),
    "shuffled": lambda c, rows: np.array(c.sample(rows.tolist(), len(rows))),
    "padded": lambda c, rows: np.where([c.random() < 0.3 for _ in rows], NO_ROW, rows),
}


def size_of(dataset):
    return sum(path.stat().st_size for path in Path(dataset.uri, "data").iterdir())


def pages_of(dataset):
    files = DataFiles(dataset, Store.at(dataset.uri))
    return [
        p
        for f in dataset.get_fragments()
        for p in read_pages(files.locate(f.metadata.files[0]), [1]).get(1, [])
    ]


def assert_same(one, other):
    rows = [0, one.count_rows() // 3, one.count_rows() - 1]
    assert one.schema.equals(other.schema, check_metadata=True)
    for found, expected in ((one.to_table(), other.to_table()), (one.take(rows), other.take(rows))):
        assert all(map(same_values, map(one_array, found.columns), map(one_array, expected.columns)))
    one.validate()


def check_random_case(folder, seed):
    """Returns the share of the bytes that was copied."""
    chance = random.Random(seed)
    values = COLUMNS[list(COLUMNS)[seed % len(COLUMNS)]](chance)
    if nulls := chance.choice([0, 0, 0.1, 0.6]):
        has_nulls_from = chance.choice([0, len(values) // 2])
        values = values.take(
            [None if n >= has_nulls_from and chance.random() < nulls else n for n in range(len(values))]
        )
    settings = chance.choice(
        [None] * 4 + [{"lance-encoding:compression": each} for each in ("none", "lz4", "zstd")]
    )
    schema = pa.schema([pa.field("v", values.type, bool(nulls) or chance.random() < 0.5, settings)])
    options = {
        "data_storage_version": chance.choice(["2.1", "2.2", "2.2"]),
        "max_rows_per_file": len(values) // chance.choice([1, 2, 3]) + 1,
    }
    source = lance.write_dataset(pa.table([values], schema), folder / "source", **options)
    if chance.random() < 0.4:
        source.delete("_rowid % 5 = 1")
    rows = SELECTIONS[chance.choice(list(SELECTIONS))](chance, addresses_in(source))
    (spliced, staged), (decoded, plain) = (
        copy(source, rows, folder / str(way), splice=way) for way in (True, False)
    )
    assert_same(spliced, decoded)
    assert size_of(spliced) <= 1.1 * size_of(decoded)
    assert len(pages_of(spliced)) <= len(pages_of(decoded)) + size_of(spliced) / 100_000
    if len(set(rows.tolist())) == len(rows) and not nulls:
        assert staged.fetched_bytes == pytest.approx(plain.fetched_bytes, rel=0.1)
    return copied_share(staged)


def test_both_paths_agree(tmp_path, share):
    shares = [check_random_case(tmp_path / str(seed), seed) for seed in range(share(60))]
    assert len(shares) / 3 < sum(shares) < len(shares)


@pytest.mark.parametrize("column", COLUMNS)
def test_each_kind_is_copied_and_survives_compaction(tmp_path, column):
    values = COLUMNS[column](random.Random(0))
    source = lance.write_dataset(pa.table({"v": values}), tmp_path / "source")
    rows = addresses_in(source)
    for half in (rows[::2], rows[1::2]):
        result, staged = copy(source, half, tmp_path / "target")
        assert copied_share(staged) == 1
    result.optimize.compact_files()
    assert same_values(
        one_array(result.to_table()["v"]), one_array(source.take([*rows[::2], *rows[1::2]])["v"])
    )


@pytest.mark.parametrize("column", ["vectors", "bytes"])
def test_shuffled_rows_are_read_through_a_bounded_buffer(store, monkeypatch, column):
    chance = random.Random(0)
    values = COLUMNS[column](chance)
    values = values.take([None if n % 7 == 0 and n > len(values) / 2 else n for n in range(len(values))])
    source = lance.write_dataset(
        pa.table({"v": values}), store.uri, max_rows_per_file=len(values) // 3, storage_options=store.options
    )
    rows = chance.choices(range(len(values)), k=len(values))
    addresses = np.where(np.arange(len(rows)) % 50 == 0, NO_ROW, addresses_in(source)[rows])
    buffers = []

    def read_and_note(wanted):
        assert all((np.diff(ranges.starts) > 0).all() for ranges in wanted)
        buffers.append(read_ranges(wanted))
        return buffers[-1]

    monkeypatch.setattr(column_writer, "_PAGE_BYTES", 200_000)
    monkeypatch.setattr(source_rows, "_BUFFER_BYTES", 1_000_000)
    monkeypatch.setattr(source_rows, "read_ranges", read_and_note)
    result, staged = copy(store, addresses, store.beside(f"{store.uri}-target"))
    assert same_values(
        one_array(result.to_table()["v"]), values.take(pa.array(rows, mask=addresses == NO_ROW))
    )
    assert copied_share(staged) > 0.9
    assert 3 <= len(buffers) <= 5
    assert max(map(len, buffers)) < 1_010_000


def test_ranges_on_a_store_are_merged(tmp_path, proxy, proxied):
    values, target = COLUMNS["zstd text"](random.Random(0)), proxied.beside(f"{proxied.uri}-target")
    source = lance.write_dataset(pa.table({"v": values}), proxied.uri, storage_options=proxied.options)
    proxy.seen.clear()
    result, staged = copy(proxied, addresses_in(source)[::2], target)
    assert sum("table.lance/data/" in request.path for request in proxy.seen) < 12
    assert (copied_share(staged), result.to_table()["v"].to_pylist()) == (1, values[::2].to_pylist())


def test_pages_that_are_copied_and_encoded_share_a_column(tmp_path, monkeypatch):
    monkeypatch.setattr(column_writer, "_PAGE_BYTES", 200_000)
    chance, big = random.Random(0), COLUMNS["zstd text"](random.Random(0))
    parts = [
        big,
        pa.array([text(chance, 5000) for _ in range(3)] * 200),
        pa.nulls(50, pa.string()),
        big[::-1],
    ]
    for part in parts:
        source = lance.write_dataset(
            pa.table({"v": part, "w": pc.utf8_reverse(part)}), tmp_path / "source", mode="append"
        )
    result, staged = copy(source, addresses_in(source), tmp_path / "target")
    assert result.to_table(["v", "w"]) == source.to_table()
    assert 0.2 < copied_share(staged) < 0.9
    assert "dictionary" in staged.spliced["v"].reasons.most_common()[0][0]


def test_target_whose_fields_have_other_ids(tmp_path):
    values = COLUMNS["fsst text"](random.Random(0))
    source = lance.write_dataset(pa.table({"v": values}), tmp_path / "source")
    target = lance.write_dataset(
        pa.table({"gone": [{"a": 1}], "v": ["x"], "s": [{"b": [1]}], "n": [0]}), tmp_path / "target"
    )
    target.drop_columns(["gone"])
    result, staged = copy(source, addresses_in(source), tmp_path / "target")
    assert (copied_share(staged), result.to_table()["v"][1:].to_pylist()) == (1, values.to_pylist())


def test_no_piece_of_a_dropped_row_is_kept(tmp_path):
    chance = random.Random(0)
    values = [text(chance, 3000) + " Qx7Zk9Wj" * 40 * (n % 2) for n in range(1000)]
    source = lance.write_dataset(pa.table({"v": values}), tmp_path / "source")
    result, staged = copy(source, addresses_in(source)[::2], tmp_path / "target")
    tables = [
        page.layout.message(7, 6).data(1)
        for page in (
            pages_of(copy(source, addresses_in(source), tmp_path / "all")[0])[0],
            pages_of(result)[0],
        )
    ]
    assert [b"7Zk" in table or b"k9W" in table for table in tables] == [True, False]
    assert (copied_share(staged), result.to_table()["v"].to_pylist()) == (1, values[::2])
    assert not set(b"QxZkWj79") & set(tables[1][8 : 8 + 8 * tables[1][0]])


def test_fsst_escapes_are_told_from_symbols():
    table = (bytes([3, 0, 0, 1]) + b"TSSF" + b"one.....two.....six....." + bytes([3, 3, 3])).ljust(
        2312, b"\0"
    )
    blanked, size = fsst.blank_unused_symbols(
        table, np.uint8([255, 255, 0, 255, 1, 255, 255, 255, 2]), np.array([9])
    )
    assert (blanked[8:32], size) == (b"one".ljust(24, b"\0"), 7)


def test_json_is_left_to_lance(tmp_path):
    values = pa.array([f'{{"a":"{n}{"x" * 900}"}}' for n in range(900)], pa.json_())
    source = lance.write_dataset(pa.table({"v": values}), tmp_path / "source")
    result, staged = copy(source, addresses_in(source), tmp_path / "target")
    assert (staged.spliced, result.to_table(["v"])) == ({}, source.to_table())


def test_column_with_an_overlay_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setenv("LANCE_ENABLE_UNSTABLE_DATA_OVERLAY_FILES", "1")
    values = COLUMNS["zstd text"](random.Random(0))
    source = lance.write_dataset(
        pa.table({"v": values}), tmp_path / "source", max_rows_per_file=len(values) - 5
    )
    source = with_overlay(source, 0, 7, "patched")
    result, _ = copy(source, addresses_in(source), tmp_path / "target")
    assert result.to_table(["v"]) == source.to_table()
    assert "patched" in result.to_table()["v"].to_pylist()


def test_batch_that_a_transform_changes_ends_the_splicing(tmp_path, monkeypatch):
    monkeypatch.setattr("lance_late_fetch.reading.fetch.BATCH_BYTES", 1_000_000)
    source = lance.write_dataset(pa.table({"v": COLUMNS["fsst text"](random.Random(0))}), tmp_path / "source")

    def upper_later_rows(rows):
        is_late = rows.columns["n"][0].as_py() >= 500
        return (
            replace(rows, columns=rows.columns | {"v": pc.utf8_upper(rows.columns["v"])}, origins={})
            if is_late
            else rows
        )

    (spliced, staged), (decoded, _) = (
        copy(source, addresses_in(source), tmp_path / str(way), splice=way, transform=upper_later_rows)
        for way in (True, False)
    )
    assert_same(spliced, decoded)
    assert 0.3 < copied_share(staged) < 0.95


@pytest.mark.parametrize("row", [0, -1])
def test_difference_in_the_rows_read_back_fails_the_run(tmp_path, monkeypatch, row):
    source, real = (
        lance.write_dataset(pa.table({"v": COLUMNS["bytes"](random.Random(0))}), tmp_path / "source"),
        SourceRows.values,
    )

    def with_a_neighbour(self, rows):
        values = real(self, rows)
        order = np.arange(len(values))
        order[row] = 1
        return values.take(order)

    monkeypatch.setattr(SourceRows, "values", with_a_neighbour)
    with pytest.raises(JobError, match="values of v that were copied as stored do not read back"):
        copy(source, addresses_in(source), tmp_path / "target")


def test_null_is_refused_where_the_target_takes_none(tmp_path):
    values = pa.concat_arrays([COLUMNS["bytes"](random.Random(0)), pa.nulls(1, pa.binary())])
    source = lance.write_dataset(pa.table({"v": values}), tmp_path / "source")
    lance.write_dataset(
        pa.schema([("n", pa.int64()), pa.field("v", pa.binary(), False)]).empty_table(), tmp_path / "target"
    )
    with pytest.raises(JobError, match="'v'.*null"):
        copy(source, addresses_in(source), tmp_path / "target")


def test_damaged_files_give_a_failure_or_lances_rows(tmp_path, share):
    outcomes = set(fuzz(tmp_path, share(80)).values())
    assert {"failed", "spliced"} <= outcomes
    assert not outcomes & {"WRONG", "HUNG"}


def test_large_values_are_copied_one_by_one(store):
    chance = random.Random(0)
    values = pa.array([chance.randbytes(size) for size in sizes(chance, 50_000, 200_000)])
    source = lance.write_dataset(pa.table({"v": values}), store.uri, storage_options=store.options)
    rows = chance.sample(range(len(values)), len(values) // 2)
    result, staged = copy(store, addresses_in(source)[rows], store.beside(f"{store.uri}-target"))
    assert (copied_share(staged), result.to_table()["v"].to_pylist()) == (1, values.take(rows).to_pylist())
