"""`keep_unchanged` writes only the rows that differ."""

import shutil
from datetime import timedelta
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from lance_late_fetch import verbs
from lance_late_fetch.arrow.cast import one_array
from lance_late_fetch.errors import ComputeAgain, JobError, Superseded
from lance_late_fetch.freshness.now import status_now
from lance_late_fetch.maintenance import maintain
from lance_late_fetch.modes.rows import RowChange
from lance_late_fetch.reading import hash_cache
from lance_late_fetch.spec.status import State
from lance_late_fetch.table import layout
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store
from tests.support import refreshes
from tests.support.keeping import Pair, counts, pages

DAY = {"replace_partition": {"ds": "a"}}
OF_THE_DAY = "SELECT * FROM t WHERE ds = 'a'"


@pytest.fixture
def pair(tmp_path):
    return Pair(tmp_path)


@pytest.fixture
def hashed(monkeypatch):
    """The number of values in each read that was made to hash them."""
    sizes = []
    computed = hash_cache.ColumnHashes._computed

    def counting(self, addresses, kinds):
        sizes.append(len(addresses))
        return computed(self, addresses, kinds)

    monkeypatch.setattr(hash_cache.ColumnHashes, "_computed", counting)
    return sizes


@pytest.mark.parametrize("seed", range(12))
def test_random_histories_equal_a_fresh_run(seed, tmp_path, share):
    assert refreshes.play(seed, tmp_path, steps=share(5))["refreshes"] > 1


@pytest.mark.long
@pytest.mark.parametrize("seed", [186, 270], ids=["column without a type", "repeated rows in partitions"])
def test_histories_that_are_rare(seed, tmp_path):
    assert refreshes.play(seed, tmp_path)["refreshes"] == 7


def test_transform_may_return_no_row_of_a_type_that_arrow_cannot_build_from_a_list():
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3], permutation=[1, 0])
    assert one_array(pa.chunked_array([], kind)).type == kind


def test_it_can_be_turned_on_and_leaves_rows_where_they_are(pair):
    assert pair.run(keep_unchanged=False).rows_kept is None
    before = pair.target.to_table(["id"], with_row_address=True).to_pylist()
    pair.source.update({"heavy_html": "'new'"}, "id = 3")
    pair.source.delete("id = 4")
    pair.append(pages([5, 20]))
    receipt = pair.run()
    assert counts(receipt) == (18, 3, 2)
    assert "Kept 18 rows, added 3 and removed 2" in receipt.summary()
    after = pair.target.to_table(["id"], with_row_address=True).to_pylist()
    assert [row["id"] for row in before if row not in after] == [3, 4]
    assert pair.target.schema == pair.source.schema


def test_run_in_which_nothing_differs_commits_and_changes_nothing_further_down(pair, tmp_path):
    pair.run(OF_THE_DAY, **DAY)
    below = Store.at(str(tmp_path / "below.lance"))
    pair.run(OF_THE_DAY, sources={"t": pin_version(pair.store)}, target_uri=below.table, **DAY)
    files = pair.side_files("data")
    receipt = pair.run(OF_THE_DAY, **DAY)
    assert (receipt.target_version, counts(receipt), receipt.is_news) == (2, (20, 0, 0), False)
    assert pair.side_files("data") == files
    assert [each.state for each in status_now(below, [], lambda _: {}).partitions] == [State.UP_TO_DATE]


def test_column_that_was_added_later_stays_and_one_that_left_the_query_goes(pair):
    pair.run()
    pair.target.add_columns({"later": "id * 2"})
    pair.source.update({"title": "'new'"}, "id = 1")
    assert counts(pair.run()) == (19, 1, 1)
    assert pair.column("later")[:3] == [0, None, 4]
    assert counts(pair.run("SELECT id, ds, heavy_html FROM t")) == (0, 20, 20)
    assert set(pair.column("title")) == {None}


def test_empty_result_needs_allow_empty(pair):
    pair.run()
    with pytest.raises(JobError, match="would remove 20 rows"):
        pair.run("SELECT * FROM t WHERE false")
    assert counts(pair.run("SELECT * FROM t WHERE false", allow_empty=True)) == (0, 0, 20)


def test_column_that_grows_keeps_no_wrong_row(pair):
    pair.run("SELECT id::INT AS id, heavy_html FROM t")
    pair.append(pages([1 << 40]))
    pair.run("SELECT id, heavy_html FROM t", merge_schema=True)
    assert pair.column("id") == [*range(20), 1 << 40]
    assert counts(pair.run("SELECT id, heavy_html FROM t", merge_schema=True)) == (21, 0, 0)


CHANGES = {
    "update": lambda table: table.update({"title": "'edited'"}, "id = 2"),
    "delete": lambda table: table.delete("id = 2"),
    "append": lambda table: lance.write_dataset(pages([2]), table.uri, mode="append"),
    "in place": lambda table: (
        table.merge_insert("id")
        .when_matched_update_all()
        .execute(pa.table({"id": [2], "heavy_html": ["edited"]}))
    ),
    "compaction": lambda table: table.optimize.compact_files(),
    "restore": lambda table: table.checkout_version(1).restore(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_before_the_commit_makes_it_compare_again(pair, before_commit, change):
    pair.run(f"{OF_THE_DAY} AND id < 10", **DAY)
    pair.run(OF_THE_DAY, **DAY)
    pair.source.delete("id = 7")
    before_commit(lambda: CHANGES[change](pair.target), pair.store.uri)
    pair.run(OF_THE_DAY, **DAY)
    assert pair.target.to_table().sort_by("id") == pair.source.to_table()


def test_change_to_another_partition_costs_no_comparison(pair):
    pair.run(OF_THE_DAY, **DAY)
    pair.source.delete("id = 7")
    run = pair.staged(OF_THE_DAY, **DAY)
    lance.write_dataset(pages([50], "b"), pair.store.uri, mode="append")
    assert counts(run.commit()) == (19, 0, 1)
    run = pair.staged(OF_THE_DAY, **DAY)
    pair.target.delete("id = 8")
    with pytest.raises(ComputeAgain):
        run.commit()


@pytest.mark.parametrize("mode", [DAY, {"dynamic_partitions": ["ds"]}])
def test_rows_that_stay_count_as_written_for_an_earlier_upsert(pair, mode):
    pair.append(pages([50], "b"))
    pair.run()
    late = pair.staged("SELECT * REPLACE ('old' AS title) FROM t WHERE id = 3", verbs.Upsert, key=["id"])
    elsewhere = pair.staged(
        "SELECT * REPLACE ('old' AS title) FROM t WHERE id = 50", verbs.Upsert, key=["id"]
    )
    assert counts(pair.run(OF_THE_DAY, **mode)) == (20, 0, 0)
    with pytest.raises(Superseded):
        late.commit()
    elsewhere.commit()
    assert pair.target.to_table(filter="title = 'old'")["id"].to_pylist() == [50]


def test_increment_further_down_takes_added_rows_and_refuses_removed_ones(pair, tmp_path):
    below = Store.at(str(tmp_path / "below.lance"))

    def follow():
        source = pin_version(pair.store).starting("target")
        return pair.run(sources={"t": source}, target_uri=below.table, incremental=True, keep_unchanged=False)

    pair.run()
    assert follow().rows == 20
    pair.append(pages([20]))
    pair.run()
    assert follow().rows == 1
    pair.run()
    pair.append(pages([21]))
    pair.source.delete("id = 0")
    pair.run()
    with pytest.raises(JobError, match="replaced"):
        follow()
    with pytest.raises(JobError, match="Increments are written to"):
        pair.run(target_uri=below.table)


def test_each_value_is_hashed_once(pair, hashed):
    pair.run()
    pair.run()
    assert sum(hashed) == 40
    hashed.clear()
    pair.append(pages([20]))
    pair.run()
    pair.run()
    assert hashed == [1, 1]


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-3] + b"abc")]
)
def test_cache_may_be_deleted_or_damaged(pair, damage):
    pair.run()
    pair.run()
    for path in pair.side_files(layout.HASHES):
        damage(path)
    pair.source.update({"heavy_html": "'new'"}, "id = 3")
    assert counts(pair.run()) == (19, 1, 1)


def test_file_that_another_program_names_alike_is_hashed_anew(pair):
    def write_as_one_name(rows):
        shutil.rmtree(pair.source_store.uri)
        dataset = lance.write_dataset(rows, pair.source_store.uri)
        (fragment,) = (each.metadata for each in dataset.get_fragments())
        Path(dataset.uri, "data", fragment.files[0].path).rename(Path(dataset.uri, "data", "part-0.lance"))
        fragment.files[0]._path = "part-0.lance"
        lance.LanceDataset.commit(dataset.uri, lance.LanceOperation.Overwrite(dataset.schema, [fragment]), 1)

    write_as_one_name(pages(range(3)))
    pair.run()
    pair.run()
    write_as_one_name(pages(range(3)).set_column(3, "heavy_html", pages([0, 1, 9])["heavy_html"]))
    assert counts(pair.run()) == (2, 1, 1)


def test_maintenance_trims_the_cache_and_a_purge_deletes_it(pair, hashed):
    pair.run()
    pair.run()
    size = len(pair.side_files(layout.HASHES))
    pair.source.delete("id < 6")
    maintain(pair.store, compaction=None, keep_versions_for=timedelta(7), update_indexes=False)
    assert len(pair.side_files(layout.HASHES)) == size - 1
    hashed.clear()
    pair.run()
    assert hashed == []
    pair.compact_and_purge()
    assert pair.side_files(layout.HASHES) == []


@pytest.mark.parametrize("way", [{"overwrite": True}, {"replace_partition": {"ds": "a"}}], ids=str)
@pytest.mark.parametrize(
    ("sql", "stays"), [("SELECT * FROM t", True), ("SELECT id, ds, heavy_html FROM t", False)]
)
def test_version_shows_the_columns_of_a_receipt_that_does_not_name_them(pair, monkeypatch, way, sql, stays):
    pair.run("SELECT *, NULL::BIGINT AS later FROM t", keep_unchanged=False, **way)
    with monkeypatch.context() as patch:  # as release 0.3.0 has stored it
        patch.setattr(RowChange, "written_columns", [])
        pair.run(keep_unchanged=False, **way)
    pair.target.update({"later": "id"})
    pair.run(sql, **way)
    assert (
        pair.target.count_rows("title IS NOT NULL AND later IS NOT NULL") == pair.target.count_rows() * stays
    )


def test_column_that_a_revert_has_brought_back_goes_again(pair):
    way, without_title = {"replace_partition": {"ds": "a"}}, "SELECT id, ds, heavy_html FROM t"
    version = pair.run(**way).target_version
    pair.run(without_title, **way)
    pair.publish(verbs.Revert(uri=pair.store.table, partition={"ds": "a"}, to_version=version).to_job())
    pair.run(without_title, **way)
    assert set(pair.column("title")) == {None}
