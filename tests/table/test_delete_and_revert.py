"""Deletes beside other writers, and reverts."""

from dataclasses import replace

import lance
import pyarrow as pa
import pytest

from lance_late_fetch import runner
from lance_late_fetch.changes.column_names import former_names
from lance_late_fetch.changes.walk import changes_since
from lance_late_fetch.errors import JobError
from lance_late_fetch.maintenance import maintain
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table.history import History
from lance_late_fetch.table.store import Store
from tests.support import runs
from tests.support.changes import delete, delete_job, revert_job, staged, upsert, values, writers
from tests.support.runs import ROWS, published
from tests.support.without_spark import LocalLauncher


@pytest.fixture
def table(tmp_path):
    return Store.at(lance.write_dataset(values("old", range(4)), tmp_path / "t", max_rows_per_file=2).uri)


@pytest.mark.parametrize(
    ("where", "checks", "error"),
    [
        ("true", None, "every row of .*, 4 in all.* allow_empty"),
        ("k > 0", Checks(max_rows=2), "chooses 3 rows, more than 2"),
        ("k > 9", Checks(min_rows=1), "chooses 0 rows, fewer than 1"),
        ("k = 1", Checks(unique="k"), "only the checks"),
        (" ; ", None, "is empty"),
    ],
)
def test_delete_that_is_refused_removes_nothing(table, where, checks, error):
    with pytest.raises(JobError, match=error):
        delete(table, where, checks=checks)
    assert table.head().version == 1


def test_delete_writes_no_data_file_and_only_a_removal_is_news(table):
    files = table.list("data")
    assert [delete(table, "WHERE k > 0;").is_news for _ in range(2)] == [True, False]
    assert (writers(table), table.list("data")) == ([(0, "old")], files)


@pytest.mark.parametrize(
    ("other", "left"),
    [
        (lambda store: store.head().optimize.compact_files(), [0, 2, 3]),
        (lambda store: store.head().update({"k": "1"}, "k = 3"), [0, 2]),
        (lambda store: store.head().update({"k": "9"}, "k = 1"), [0, 2, 3, 9]),
        (lambda store: store.head().delete("k = 0"), [2, 3]),
        (lambda store: upsert(store, values("other", [1])), [0, 2, 3]),
    ],
    ids=["compaction", "update into it", "update out of it", "delete", "upsert"],
)
def test_delete_comes_after_a_writer_that_gets_in_first(table, before_commit, other, left):
    before_commit(lambda: other(table), table.uri)
    delete(table, "k = 1")
    assert [key for key, _ in writers(table)] == left


def test_append_during_a_delete_counts_as_after_it(table):
    run = staged(table, delete_job(table, "k = 1"))
    lance.write_dataset(values("other", [1]), table.uri, mode="append")
    run.commit()
    assert writers(table)[:2] == [(0, "old"), (1, "other")]


@pytest.fixture
def days(tmp_path):
    """Version 2 has two good days, and then a bad run replaces the first."""
    store = Store.at(str(tmp_path / "days"))
    for writer, day in (("good", "a"), ("good", "b"), ("bad", "a"), ("newer", "b")):
        published(store, writer, {"ds": day})
    return store


def revert(store, partition=runs.DAY_A, version=2, force=False):
    return runner.run(
        revert_job(store.table, partition, version, force=force), Credentials(), LocalLauncher()
    )


def test_revert_leaves_the_other_partitions_and_their_deletes(days):
    delete(days, "ds = 'b' AND n = 0")
    published(days, "empty", {"ds": "a"}, rows=0, target_options={"allow_empty": True})
    revert(days)
    assert runs.writers(days) == {("a", "good"): ROWS, ("b", "newer"): ROWS - 1}


@pytest.mark.parametrize(
    "remove", [delete, lambda store, where: store.head().delete(where)], ids=["ours", "Lance's"]
)
def test_revert_brings_deleted_rows_back_only_if_forced(days, remove):
    remove(days, "ds = 'a' AND n = 0")
    days.head().optimize.compact_files()
    with pytest.raises(JobError, match="Version 5 .* has deleted rows of ds=a"):
        revert(days)
    assert revert(days, force=True).rows == ROWS


def test_delete_during_a_revert_stops_it(days, before_commit):
    before_commit(lambda: days.head().delete("ds = 'a' AND n = 0"), days.uri)
    with pytest.raises(JobError, match="has deleted rows"):
        revert(days)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"version": 9}, "does not exist"),
        ({"partition": {"ds": "c"}}, "no row with ds=c"),
        ({"partition": {"day": "a"}}, "must have day"),
    ],
)
def test_revert_of_nothing_is_refused(days, options, error):
    with pytest.raises(JobError, match=error):
        revert(days, **options)


def reuse_an_id(dataset):
    dataset.drop_columns(["b"])
    dataset.optimize.compact_files()
    dataset.add_columns({"c": "'new'"})


COLUMN_CHANGES = {
    "renamed and cast": (
        lambda d: (
            d.alter_columns({"path": "a", "name": "c"}),
            d.alter_columns({"path": "c", "data_type": pa.large_string()}),
        ),
        {"c": "a", "b": "b"},
    ),
    "dropped and added": (
        lambda d: (d.drop_columns(["b"]), d.add_columns(pa.field("b", pa.string()))),
        {"a": "a"},
    ),
    "its id is used again": (reuse_an_id, {"a": "a"}),
    "overwritten in another order": (
        lambda d: lance.write_dataset(d.to_table(["b", "a"]), d.uri, mode="overwrite"),
        {"a": "a", "b": "b"},
    ),
    "renamed and restored": (
        lambda d: (d.alter_columns({"path": "a", "name": "c"}), d.checkout_version(1).restore()),
        {"a": "a", "b": "b"},
    ),
    "renamed behind a cleanup": (
        lambda d: (
            d.alter_columns({"path": "a", "name": "c"}),
            d.delete("b = 'x'"),
            d.cleanup_old_versions(versions=[2]),
        ),
        None,
    ),
}


@pytest.mark.parametrize("change", COLUMN_CHANGES)
def test_columns_are_followed_back(tmp_path, change):
    apply, expected = COLUMN_CHANGES[change]
    apply(lance.write_dataset(pa.table({"a": ["x", "y"], "b": ["x", "y"]}), tmp_path, max_rows_per_file=1))
    store = Store.at(str(tmp_path))
    assert former_names(changes_since(History(store, store.head()), 1)) == expected


def keyed(rows):
    return pa.table({"k": list(rows), "ds": list(rows.values())})


def revert_day(store, ds, force=False):
    return runner.run(revert_job(store.table, {"ds": ds}, 1, force=force), Credentials(), LocalLauncher())


def days_by_key(store):
    return sorted(tuple(row.values()) for row in store.head().to_table().to_pylist())


@pytest.fixture
def by_key(tmp_path):
    return Store.at(lance.write_dataset(keyed({1: "a", 2: "a", 3: "b"}), tmp_path / "keyed").uri)


@pytest.mark.parametrize(
    ("upserts", "ds", "error"),
    [
        ([{1: "b"}], "a", "1 key twice"),
        ([{1: "b"}], "b", "would lose keys"),
        ([{9: "a"}, {9: "b"}], "b", "would lose keys"),
    ],
)
def test_revert_doubles_and_loses_no_key_that_an_upsert_has_moved(by_key, upserts, ds, error):
    for rows in upserts:
        upsert(by_key, keyed(rows))
    before = days_by_key(by_key)
    with pytest.raises(JobError, match=f"{error}.*force"):
        revert_day(by_key, ds)
    assert days_by_key(by_key) == before
    revert_day(by_key, ds, force=True)
    assert days_by_key(by_key) != before


@pytest.mark.parametrize("upserts", [[{1: "a", 9: "a"}], [{1: "b"}, {1: "a"}], [{3: "c"}]])
def test_revert_undoes_upserts_that_leave_its_keys_in_place(by_key, upserts):
    for rows in upserts:
        upsert(by_key, keyed(rows))
    revert_day(by_key, "a")
    assert [row for row in days_by_key(by_key) if row[0] != 3] == [(1, "a"), (2, "a")]


def test_upsert_that_moves_a_key_during_a_revert_stops_it(by_key, before_commit):
    before_commit(lambda: upsert(by_key, keyed({1: "b"})), by_key.uri)
    with pytest.raises(JobError, match="Superseded|keys twice"):
        revert_day(by_key, "a")
    assert days_by_key(by_key) == [(1, "b"), (2, "a"), (3, "b")]


@pytest.mark.parametrize("is_purged", [False, True])
def test_second_delete_under_one_run_key_is_refused(table, is_purged):
    def with_key(where):
        job = replace(delete_job(table, where), attempt=Attempt.by_user("today", {"operation": "delete"}))
        return runner.run(job, Credentials(), LocalLauncher())

    first = with_key("k = 0")
    if is_purged:
        maintain(table, compaction={}, update_indexes=True, keep_versions_for=None, purge=True)
    else:
        table.head().insert(values("later", [0]))
    before = table.head().version
    assert with_key("k = 0").attempt_id == first.attempt_id
    with pytest.raises(JobError, match="this is another delete"):
        with_key("k = 1")
    assert table.head().version == before
