"""What a file's name says of its bucket is true, after any history."""

import logging
from collections import Counter
from datetime import timedelta

import lance
import pyarrow as pa
import pytest

from lance_late_fetch import runner
from lance_late_fetch.errors import JobError
from lance_late_fetch.maintenance import maintain
from lance_late_fetch.reading.buckets import Buckets
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import Overwrite, ReplacePartition
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.reads import Selection
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table.fragments import data_files, fragments_of, has_random_name
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store
from lance_late_fetch.writing import fragments
from tests.support import without_spark
from tests.support.buckets import KEYS, contents, layout_of, play, require_true_layout
from tests.support.splicing import with_overlay

BY_V = NewTable(bucket_by=["v"], buckets=4)


@pytest.fixture
def table(tmp_path):
    return Store.at(str(tmp_path / "table"))


def rows(first=0, count=100, **more):
    ids = range(first, first + count)
    return pa.table({"id": ids, "v": pa.array([n * 37 % 101 for n in ids], pa.int32()), **more})


def publish(store, data, mode=None):
    job = Job(Query({}, frame="rows"), Target(store.table, mode or Overwrite(new_table=BY_V)))
    return runner.run(job, Credentials({}, store.options), without_spark.LocalLauncher(query=lambda _: data))


def compact(store, purge=False, **options):
    return maintain(
        store, compaction=options, update_indexes=True, keep_versions_for=timedelta(0), purge=purge
    )


def test_random_histories(tmp_path, share):
    met = sum((play(tmp_path / str(seed), seed, 8) for seed in range(share(len(KEYS)))), Counter())
    assert {"sorted", "unsorted", "followed", "skipped"} <= met.keys()
    assert met["mixed"] + met["no buckets"]


def test_maintenance_merges_the_files_of_each_bucket_in_their_order(store):
    for day in range(3):
        publish(store, rows(100 * day), ReplacePartition({"ds": str(day)}, new_table=BY_V))
    before = [
        [store.head().get_fragment(number).to_table() for number in bucket]
        for bucket in layout_of(store).fragment_ids
    ]
    assert (compact(store).fragments_added, compact(store).fragments_added) == (4, 0)
    after = [store.head().get_fragment(number).to_table() for (number,) in layout_of(store).fragment_ids]
    assert after == list(map(pa.concat_tables, before))
    assert require_true_layout(store) == "unsorted"
    assert all(map(has_random_name, data_files(fragments_of(store.head()))))


def test_run_in_many_files_stays_sorted_through_a_purge_a_repack_and_a_merge(table, monkeypatch):
    monkeypatch.setattr(fragments, "_LARGEST_FILE_BYTES", 1)
    publish(table, rows())
    assert len(table.head().get_fragments()) > 8
    table.head().delete("id % 10 = 0")
    maintain(table, compaction=None, update_indexes=False, keep_versions_for=timedelta(0), purge=True)
    assert require_true_layout(table) == "sorted"
    table.head().add_columns({"more": "id + 1"})
    compact(table, scope="repack_columns", max_data_files_per_fragment=1)
    assert {len(fragment.files) for fragment in fragments_of(table.head())} == {1}
    assert require_true_layout(table) == "sorted"
    publish(table, table.head().to_table())
    compact(table)
    assert (len(table.head().get_fragments()), require_true_layout(table)) == (4, "sorted")


def swap_with_id(head):
    """The key's name and mark go to another column of the same file."""
    mark = {key.decode(): value.decode() for key, value in head.schema.field("v").metadata.items()}
    head.drop_columns(["v"])
    head.alter_columns({"path": "twin", "name": "v"})
    head.update_field_metadata({"v": mark})


CHANGES = {
    "a rename": (lambda head: head.alter_columns({"path": "v", "name": "w"}), "sorted"),
    "a new column": (lambda head: head.add_columns({"more": "id"}), "sorted"),
    "a small append": (lambda head: head.insert(rows(200, 3)), "mixed"),
    "a large append": (lambda head: head.insert(rows(200)), "no buckets"),
    "a compaction": (lambda head: head.optimize.compact_files(), "no buckets"),
    "a cast": (lambda head: head.alter_columns({"path": "v", "data_type": pa.int64()}), "no buckets"),
    "a drop": (lambda head: head.drop_columns(["v"]), "no buckets"),
    "a swap": (swap_with_id, "no buckets"),
    "a file that is added twice": (
        lambda head: lance.LanceDataset.commit(
            head.uri, lance.LanceOperation.Append([fragments_of(head)[0]]), head.version
        ),
        "unsorted",
    ),
}


@pytest.mark.parametrize(("change", "lies"), CHANGES.values(), ids=CHANGES)
def test_change_by_another_program(table, change, lies):
    publish(table, rows(twin=pa.array(range(100), pa.int32())))
    change(table.head())
    assert require_true_layout(table) == lies


def test_overlay_of_the_key_takes_its_fragment_out_of_its_bucket(table, monkeypatch):
    monkeypatch.setenv("LANCE_ENABLE_UNSTABLE_DATA_OVERLAY_FILES", "1")
    keys = [0] * 90 + list(range(1, 11))
    publish(table, pa.table({"id": range(100), "v": keys}))
    smallest = min(fragments_of(table.head()), key=lambda fragment: fragment.physical_rows)
    with_overlay(table.head(), smallest.id, 0, 0)
    assert require_true_layout(table) == "mixed"


def test_key_that_grows_has_another_hash(table):
    publish(table, rows(), ReplacePartition({"ds": "a"}, new_table=BY_V))
    wide = pa.table({"id": [-1], "v": [2**40]})
    publish(table, wide, ReplacePartition({"ds": "b"}, merge_schema=True))
    assert require_true_layout(table) == "no buckets"
    publish(table, table.head().to_table(), Overwrite())
    assert require_true_layout(table) == "sorted"


@pytest.mark.parametrize(("shares", "lies"), [("in two tasks", "no buckets"), ("backwards", "unsorted")])
def test_writer_labels_only_what_it_has_seen(table, monkeypatch, shares, lies):
    real = without_spark.in_buckets
    wrong = {
        "in two tasks": lambda rows, *_: [rows[:50].to_batches(), rows[50:].to_batches()],
        "backwards": lambda *arguments: [batches[::-1] for batches in real(*arguments)],
    }
    monkeypatch.setattr(without_spark, "in_buckets", wrong[shares])
    publish(table, rows())
    assert require_true_layout(table) == lies


def test_replace_schema_gives_a_table_its_buckets_or_none(table, caplog):
    publish(table, rows(), Overwrite())
    with caplog.at_level(logging.WARNING):
        publish(table, rows())
    assert "exists with no buckets, so bucket_by has no effect" in caplog.text
    publish(table, rows(), Overwrite(new_table=BY_V, replace_schema=True))
    assert require_true_layout(table) == "sorted"
    more = rows(more=range(100)).select(["more", "v", "id"])
    publish(table, more, Overwrite(new_table=NewTable(bucket_by="v", buckets=3), replace_schema=True))
    assert (str(Buckets.of(table.head().schema)), require_true_layout(table)) == ("3 buckets by v", "sorted")
    publish(table, more, Overwrite(replace_schema=True))
    assert Buckets.of(table.head().schema) is None
    assert "drops its 3 buckets by v" in caplog.text


def test_skip_unchanged_runs_for_a_new_table_that_replaces_the_schema(table):
    source = Store.at(f"{table.uri}-source")
    lance.write_dataset(rows(), source.uri)

    def is_skipped(new_table, replace_schema=True):
        mode = Overwrite(new_table=new_table, replace_schema=replace_schema, skip_unchanged=True)
        job = Job(
            Query({"t": pin_version(source)}, "SELECT * FROM t"), Target(table.table, mode), settings="any"
        )
        return runner.run(job, Credentials(), without_spark.LocalLauncher(reads=[Selection()])).was_up_to_date

    wider = NewTable({"id": "int64", "v": "int64"})
    assert [is_skipped(each) for each in (None, None, BY_V, BY_V, wider)] == [False, True, False, True, False]
    assert [is_skipped(each, replace_schema=False) for each in (None, BY_V)] == [False, True]


def test_copy_of_a_bucketed_table_is_plain(table):
    publish(table, rows())
    for name, new_table in {"copy": None, "declared": NewTable(table.head().schema)}.items():
        copy = Store.at(f"{table.uri}-{name}")
        publish(copy, table.head().to_table(), Overwrite(new_table=new_table))
        assert (Buckets.of(copy.head().schema), contents(copy)) == (None, contents(table))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_by": "v"}, "Give bucket_by and buckets together"),
        ({"buckets": 4}, "Give bucket_by and buckets together"),
        *(
            ({"bucket_by": "v", "buckets": n}, "whole number from 1 to 4,096")
            for n in (0, -1, 1.5, "x", True, 5000)
        ),
        ({"bucket_by": "w", "buckets": 4}, "bucket_by names 'w', which the table lacks"),
        *(
            ({"bucket_by": name, "buckets": 4}, "Bucket by strings")
            for name in ("float", "list", "nanos", "json")
        ),
    ],
)
def test_bad_buckets_are_refused(table, options, message):
    odd = {
        "float": [0.5],
        "list": [[1]],
        "nanos": pa.array([1], pa.timestamp("ns")),
        "json": pa.array(["1"], pa.json_()),
    }
    with pytest.raises(JobError, match=message):
        publish(table, rows(count=1, **odd), Overwrite(new_table=NewTable(**options)))
    assert table.open() is None


def test_buckets_as_users_type_them(table):
    new_table = NewTable(bucket_by=" V", buckets="4 ")
    assert NewTable.from_json(new_table.to_json()) == new_table
    publish(table, rows(), Overwrite(new_table=new_table))
    assert str(Buckets.of(table.head().schema)) == "4 buckets by v"
