"""merge_schema and replace_schema, without Spark."""

import json
import math
import os
import signal
import uuid
from decimal import Decimal
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from lance_late_fetch import Checks, maintain, runner
from lance_late_fetch.arrow.open_types import is_open, opened
from lance_late_fetch.changes.added_rows import added_rows
from lance_late_fetch.errors import ComputeAgain, JobError
from lance_late_fetch.freshness.now import status_now
from lance_late_fetch.reading.source import Table
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.files import Files
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import Overwrite, ReplacePartition, Upsert
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.status import State
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store
from tests.support.changes import revert_job
from tests.support.folders import load, put
from tests.support.growing_json import as_written, days_of_rows
from tests.support.manual import examples
from tests.support.series import maintain_and_clean
from tests.support.without_spark import LocalLauncher, StagedRun, all_rows
from tests.table.test_every_mode import PROCESSES

on_disk = pytest.mark.parametrize("store", ["local"], indirect=True)
pytestmark = on_disk
VECTOR = pa.list_(pa.float32(), 2)


def job_for(store, mode, checks=None):
    return Job(Query({}, frame="rows"), Target(store.table, mode, checks), Attempt())


def write(store, table, mode, checks=None, **staging):
    launcher = LocalLauncher(query=lambda _: table, **staging)
    return runner.run(job_for(store, mode, checks), Credentials({}, store.options), launcher)


def day(store, ds, values, kind=None, **options):
    """Publishes column v."""
    field = kind if isinstance(kind, pa.Field) else pa.field("v", kind or pa.array(values).type)
    return write(
        store,
        pa.table([pa.array(values, field.type)], schema=pa.schema([field])),
        ReplacePartition({"ds": ds}, **options),
    )


def staged_day(store, ds, values):
    mode = ReplacePartition({"ds": ds}, merge_schema=True)
    prepared = runner.Runner(job_for(store, mode), Credentials()).prepare()
    return StagedRun(prepared, Credentials(), query=lambda _: pa.table({"v": values}))


def json_day(store, ds, rows, mode=None, **options):
    folder = Path(store.uri).parent / uuid.uuid4().hex
    put(folder, {"drop/a": "\n".join(map(json.dumps, rows))})
    head = store.open()
    table = load(
        Files(f"{folder}/drop", "json"), Store.at(f"{folder}/scratch"), () if head is None else head.schema
    )
    return write(store, table.open().to_table(), mode or ReplacePartition({"ds": ds}, **options))


def values(store, version=None):
    table = store.open(version).to_table()
    return table.sort_by("ds")["v"].to_pylist()


def states(store):
    return {each.state for each in status_now(store, ["ds"], lambda _: {}).partitions}


def unreferenced(store):
    versions = [store.open(each["version"]) for each in store.head().versions()]
    referenced = {
        file.path for each in versions for fragment in each.get_fragments() for file in fragment.data_files()
    }
    return {path.name for path in Path(store.uri, "data").iterdir()} - referenced


def require_the_same_in_every_way(dataset, written):
    scanned = dataset.to_table()
    assert as_written(scanned.sort_by("id").to_pylist()) == as_written(written)
    assert dataset.take(range(0, len(scanned), 3)).to_pylist() == scanned.to_pylist()[::3]
    assert dataset.to_table(filter="id % 2 = 0").to_pylist() == [
        r for r in scanned.to_pylist() if r["id"] % 2 == 0
    ]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_60_days_of_json_that_gain_keys_and_settle_types_read_back_as_written(store, seed):
    written = []
    for number, rows in enumerate(days_of_rows(seed, 60)):
        json_day(store, f"{number:02}", rows, merge_schema=True)
        written += [row | {"ds": f"{number:02}"} for row in rows]
        if number % 7 == 3:
            store.head().delete(f"id = {written.pop(-2)['id']}")
        if number % 25 == 24:
            store.head().optimize.compact_files()
        if number % 10 == 9:
            require_the_same_in_every_way(store.head(), written)
    store.head().validate()
    edited = [
        each for each in status_now(store, ["ds"], lambda _: {}).partitions if each.state is State.EDITED
    ]
    assert [int(each.partition["ds"]) for each in edited] == list(range(3, 60, 7))
    assert not unreferenced(store)


@pytest.mark.parametrize(
    ("first", "second", "then"),
    [
        ({"a": 1}, {"a": 2, "b": "x"}, {"a": 1, "b": None}),
        ([{"a": 1}, None], [{"b": [{"c": 1}]}], [{"a": 1, "b": None}, None]),
    ],
)
def test_struct_gains_a_key_without_a_file_being_written(store, first, second, then):
    json_day(store, "1", [{"v": first}, {"v": None}])
    before = store.head().get_fragments()[0].metadata
    with pytest.raises(
        JobError, match="'v' is .*struct<.*in the result but .*struct<.*set merge_schema to add"
    ):
        json_day(store, "2", [{"v": second}])
    assert store.head().version == 1
    json_day(store, "2", [{"v": second}], merge_schema=True)
    assert values(store)[:2] == [then, None]
    assert as_written(values(store)[2]) == second
    assert store.head().get_fragments()[0].metadata == before
    assert states(store) == {State.UP_TO_DATE}


@pytest.mark.parametrize("version", ["2.0", "2.1", "2.2"])
@pytest.mark.parametrize(
    ("first", "second", "then"),
    [
        (None, 5, None),
        (None, [[1.5]], None),
        ([], [{"name": "cat"}], []),
        ([None], [True], [None]),
        ({}, {"a": 1}, {"a": None}),
        ([{}], [{"a": [1]}], [{"a": None}]),
        ([{"n": 1, "o": None}], [{"n": 2, "o": 0.5}], [{"n": 1, "o": None}]),
    ],
    ids=str,
)
def test_open_type_never_blocks_the_day_that_settles_it(store, version, first, second, then):
    json_day(store, "1", [{"v": first}] * 3, new_table=NewTable(file_version=version))
    json_day(store, "2", [{"v": second}])
    json_day(store, "3", [{"v": first}])
    assert values(store) == [then, then, then, second, then]
    assert values(store, 1) == [json.loads(json.dumps(first).replace("{}", '"{}"'))] * 3
    assert states(store) == {State.UP_TO_DATE}


@pytest.mark.parametrize(("value", "later"), [("text", None), (7, None), (0.5, math.nan)])
def test_day_with_only_nan_decides_no_type(store, value, later):
    for ds, each in enumerate([math.nan, math.nan, value, math.nan]):
        json_day(store, str(ds), [{"v": each}])
    assert repr(values(store)) == repr([None, None, value, later])


def test_table_records_which_types_are_open(store):
    json_day(store, "1", [{"v": None, "text": "x"}])
    assert [is_open(field) for field in store.head().schema] == [True, False, False]
    json_day(store, "2", [{"v": 1}])
    assert not any(map(is_open, store.head().schema))


def test_column_of_the_null_type_takes_text(store):
    day(store, "1", [None], pa.null())
    day(store, "2", ["text"])
    assert values(store) == [None, "text"]


def test_text_that_was_declared_or_has_values_is_not_open(store):
    day(store, "1", [None], pa.string())
    with pytest.raises(JobError, match="'v' is int64 in the result but string in .*replace_schema"):
        day(store, "2", [1], merge_schema=True)
    other = store.beside(f"{store.uri}2")
    for ds, value in enumerate([None, "7", None]):
        json_day(other, str(ds), [{"v": value}])
    with pytest.raises(JobError, match="'v' is int64 in the result but string in .*no longer open"):
        json_day(other, "3", [{"v": 1}], merge_schema=True)
    assert (values(other), other.head().version) == ([None, "7", None], 3)


def test_open_result_takes_the_targets_type_unless_it_has_values(store):
    day(store, "1", [1])
    day(store, "2", [None], opened(pa.field("v", pa.string())))
    with pytest.raises(JobError, match="'v' is string in the result but int64"):
        day(store, "3", ["7"], opened(pa.field("v", pa.string())))
    assert values(store) == [1, None]


def nested(kind):
    return pa.list_(pa.struct({"s": pa.string(), "n": kind}))


@pytest.mark.parametrize("version", ["2.0", "2.2"])
@pytest.mark.parametrize(
    ("stored", "given", "value", "wide"),
    [
        (pa.int32(), pa.int64(), 2**40, pa.int64()),
        (pa.uint32(), pa.int8(), -1, pa.int64()),
        (pa.float32(), pa.float64(), 0.1, pa.float64()),
        (pa.int64(), pa.float64(), 0.5, pa.float64()),
        (pa.float32(), pa.int64(), 2**40 + 1, pa.float64()),
        (pa.int64(), pa.decimal128(38, 0), Decimal(2**64), pa.decimal128(38, 0)),
    ],
    ids=str,
)
def test_numbers_widen_at_any_depth(store, version, stored, given, value, wide):
    def table(kind, numbers):
        lists = [[{"s": "x", "n": n}] for n in numbers]
        return pa.table({"v": pa.array(numbers, kind), "l": pa.array(lists, nested(kind))})

    write(
        store,
        table(stored, [0, 1, None, 3]),
        ReplacePartition({"ds": "1"}, new_table=NewTable(file_version=version)),
    )
    store.head().delete("v = 0")
    with pytest.raises(JobError, match="set merge_schema to widen it"):
        write(store, table(given, [value]), ReplacePartition({"ds": "2"}))
    write(store, table(given, [value]), ReplacePartition({"ds": "2"}, merge_schema=True))
    assert store.head().to_table(["v", "l"]).equals(table(wide, [1, None, 3, value]))


def test_values_of_a_map_grow(store):
    def kind(**members):
        return pa.map_(pa.string(), pa.struct(members))

    day(store, "1", [[("k", {"a": 1})], None, []], kind(a=pa.int8()))
    day(store, "2", [[("k", {"a": 1, "b": 2})]], kind(a=pa.int8(), b=pa.int8()), merge_schema=True)
    assert values(store)[:3] == [[("k", {"a": 1, "b": None})], None, []]
    day(store, "3", [[("k", {"a": 300})]], kind(a=pa.int16()), merge_schema=True)
    assert values(store)[3:] == [[("k", {"a": 1, "b": 2})], [("k", {"a": 300, "b": None})]]


@pytest.mark.parametrize(
    ("first", "kind", "second", "why"),
    [
        ([[1, 2]], VECTOR, [[0.1, 0.2]], "a vector is never widened"),
        ([list(range(200))], pa.list_(pa.int32()), [[2**40]], "a heavy column is never widened"),
        ([2**53 + 1], pa.int64(), [0.5], "a stored value would be rounded"),
        ([1], pa.int64(), ["1"], "that could lose data"),
        ([{"a": 1}], None, [[{"a": 1}]], "that could lose data"),
    ],
)
def test_change_that_is_not_allowed_names_the_column_both_types_and_the_option(
    store, first, kind, second, why
):
    day(store, "1", first, kind)
    with pytest.raises(
        JobError, match=f"'v' is .* in the result but .* in .*, and {why}.*replace_schema"
    ) as refusal:
        day(store, "2", second, merge_schema=True)
    assert str(store.head().schema.field("v").type) in str(refusal.value)
    assert store.head().version == 1


def test_indexed_column_is_not_widened_and_other_indexes_stay(store):
    write(
        store,
        pa.table({"v": pa.array([1], pa.int32()), "w": pa.array([1], pa.int32())}),
        ReplacePartition({"ds": "1"}),
    )
    store.head().create_scalar_index("v", "BTREE")
    with pytest.raises(JobError, match="'v' is int64 .* the index v_idx"):
        day(store, "2", [2**40], merge_schema=True)
    write(store, pa.table({"w": [2**40]}), ReplacePartition({"ds": "2"}, merge_schema=True))
    assert [(index.name, index.num_rows_indexed) for index in store.head().describe_indices()] == [
        ("v_idx", 1)
    ]
    assert store.head().to_table(["w"], "v = 1").to_pylist() == [{"w": 1}]


@pytest.mark.parametrize("version", ["2.0", "2.1"])
def test_older_file_version_gains_no_member(store, version):
    day(store, "1", [{"a": 1}], new_table=NewTable(file_version=version))
    with pytest.raises(JobError, match=f"no member in file version {version}.*replace_schema"):
        day(store, "2", [{"a": 1, "b": 2}], merge_schema=True)


def test_nothing_grows_before_the_checks_have_passed_or_for_an_empty_result(store):
    def fail(staged):
        assert staged.open().to_table()["v"].to_pylist() == [2**40]
        raise JobError("A check failed")

    day(store, "1", [1], pa.int32())
    with pytest.raises(JobError, match="A check failed"):
        write(
            store,
            pa.table({"v": [2**40]}),
            ReplacePartition({"ds": "2"}, merge_schema=True),
            Checks(1),
            check=fail,
        )
    with pytest.raises(JobError, match="allow_empty"):
        day(store, "1", [], pa.int64(), merge_schema=True)
    assert store.head().version == 1


def die_after(store, step):
    owner, name = {
        "a file": (lance.LanceFragment, "merge_columns"),
        "the commit": (lance.LanceDataset, "commit"),
    }[step]
    real = getattr(owner, name)

    def and_die(*args, **kwargs):
        real(*args, **kwargs)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, and_die)
    day(store, "2", [{"n": 2**40, "new": True}], merge_schema=True)


@pytest.mark.parametrize("step", ["a file", "the commit"])
def test_killed_run_leaves_every_value_as_it_was(store, step):
    day(store, "1", [{"n": 1}, None, {"n": 3}], pa.struct({"n": pa.int32()}))
    (process := PROCESSES.Process(target=die_after, args=(store, step))).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert store.head().version == 1 + (step == "the commit")
    assert as_written(values(store)) == [{"n": 1}, None, {"n": 3}]
    day(store, "2", [{"n": 2**40, "new": True}], merge_schema=True)
    assert as_written(values(store)) == [{"n": 1}, None, {"n": 3}, {"n": 2**40, "new": True}]
    assert states(store) == {State.UP_TO_DATE}


def test_growth_loses_nothing_that_others_write_meanwhile(store, before_commit):
    def meddle():
        store.head().delete("v = 1")
        lance.write_dataset(pa.table({"v": pa.array([9], pa.int32()), "ds": ["2"]}), store.uri, mode="append")

    day(store, "1", [1, 2, 3], pa.int32())
    run = staged_day(store, "3", [2**40])
    before_commit(meddle, store.uri)
    run.commit()
    assert values(store) == [2, 3, 9, 2**40]
    assert not unreferenced(store)


def test_purge_that_deletes_the_new_files_has_them_written_again(store, before_commit):
    day(store, "1", [1, 2, 3], pa.int32())
    before_commit(lambda: maintain(store.uri, purge=True), store.uri)
    day(store, "2", [2**40], merge_schema=True)
    assert values(store) == [1, 2, 3, 2**40]
    write(store, pa.table({"w": ["x"]}), Overwrite(replace_schema=True))
    assert store.head().to_table().to_pylist() == [{"w": "x"}]


def test_runs_that_grow_one_column_at_once(store):
    day(store, "1", [{"a": 1}])
    same, also_same, other, plain = (
        staged_day(store, ds, [value])
        for ds, value in zip(
            "2345", [{"a": 2, "b": 2}, {"a": 3, "b": 3}, {"a": 4, "c": 4}, {"a": 5}], strict=True
        )
    )
    same.commit()
    also_same.commit()
    for run in (other, plain):
        with pytest.raises(ComputeAgain):
            run.commit()
    assert as_written(values(store)) == [{"a": 1}, {"a": 2, "b": 2}, {"a": 3, "b": 3}]


def test_growth_adds_no_row_for_a_reader_and_edits_no_partition_after_a_cleanup(store):
    day(store, "1", [1, 2, 3], pa.int32())
    day(store, "2", [2**40], merge_schema=True)
    pin = pin_version(store).starting(1)
    assert all_rows({"t": Table(pin, store, added_rows(pin, store))})["v"].to_pylist() == [2**40]
    day(store, "3", [0.5], merge_schema=True)
    maintain_and_clean(store)
    assert states(store) == {State.UP_TO_DATE}


def test_day_from_before_the_growth_can_be_put_back(store):
    json_day(store, "1", [{"v": {"n": 1, "o": {}}}])
    json_day(store, "1", [{"v": {"n": 0.5, "o": {"a": 1}, "new": True}}], merge_schema=True)
    runner.run(revert_job(store.table, {"ds": "1"}, 1, force=False), Credentials(), LocalLauncher())
    assert values(store) == [{"n": 1.0, "o": {"a": None}, "new": None}]


@pytest.mark.parametrize("missing_columns", ["null", "keep"])
def test_upsert_grows_and_wipes_no_member_unasked(store, missing_columns):
    rows = {"id": [1, 2], "v": [{"a": 1}, {"a": 2}], "ds": ["1", "2"]}
    lance.write_dataset(pa.table(rows), store.uri, enable_stable_row_ids=True)
    mode = Upsert(["id"], merge_schema=True, missing_columns=missing_columns)
    write(store, pa.table({"id": [2], "v": [{"a": 0.5, "b": 1}], "ds": ["2"]}), mode)
    assert values(store) == [{"a": 1, "b": None}, {"a": 0.5, "b": 1}]
    lacking = pa.table({"id": [2], "v": [{"b": 2}], "ds": ["2"]})
    if missing_columns == "null":
        write(store, lacking, mode)
        assert values(store)[1] == {"a": None, "b": 2}
    else:
        with pytest.raises(JobError, match="would wipe the members"):
            write(store, lacking, mode)


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32(), 128), pa.list_(pa.float32())], ids=["vector", "list"]
)
def test_longer_embedding_is_told_about_replace_schema_which_works(store, kind, caplog):
    short = pa.table({"id": [1], "gone": ["x"], "v": pa.array([[0.5] * 64], pa.list_(pa.float32(), 64))})
    lance.write_dataset(short, store.uri, data_storage_version="2.1").create_scalar_index("id", "BTREE")
    long = pa.table({"v": pa.array([[0.25] * 128] * 3, kind), "id": [1, 2, 3]})
    with pytest.raises(JobError, match="'v' .*replace_schema"):
        write(store, long, Overwrite(merge_schema=True))
    receipt = write(store, long, Overwrite(replace_schema=True))
    assert store.head().to_table().equals(long)
    assert store.open(2).to_table().equals(short)
    assert (receipt.target_version, receipt.rows_added, receipt.rows_removed) == (3, 3, 1)
    assert (receipt.dropped_indexes, store.head().data_storage_version) == (["id_idx"], "2.1")
    assert "id_idx" in caplog.text
    assert "id_idx" in receipt.summary()


def test_manuals_rename_and_drop_and_what_jobs_then_do(store, tmp_path, monkeypatch):
    store = store.beside(str(tmp_path / "pages.lance"))
    old = pa.table({"link": ["a"], "score": [1]})
    write(store, old, ReplacePartition({"ds": "1"}))
    monkeypatch.chdir(tmp_path)
    exec(examples("docs/schemas.md", "python")[0], {})
    assert store.head().to_table().to_pylist() == [{"url": "a", "ds": "1"}]
    assert states(store) == {State.EDITED}
    with pytest.raises(JobError, match="has no column 'link', 'score'"):
        write(store, old, ReplacePartition({"ds": "2"}))
    write(store, old, ReplacePartition({"ds": "2"}, merge_schema=True))
    assert store.head().schema.names == ["url", "ds", "link", "score"]


def test_replace_schema_keeps_the_indexes_if_the_columns_are_the_same(store):
    write(store, pa.table({"id": [1]}), Overwrite(replace_schema=True))
    store.head().create_scalar_index("id", "BTREE")
    assert write(store, pa.table({"id": [2]}), Overwrite(replace_schema=True)).dropped_indexes == []
    assert [index.name for index in store.head().describe_indices()] == ["id_idx"]


def test_replace_schema_takes_the_columns_of_new_table_and_keeps_the_file_version(store):
    lance.write_dataset(pa.table({"v": [1]}), store.uri, data_storage_version="2.0")
    new_table = NewTable(schema={"v": "float32[2]"}, file_version="2.2")
    write(
        store,
        pa.table({"v": pa.array([[1, 2]], pa.list_(pa.float32()))}),
        Overwrite(replace_schema=True, new_table=new_table),
    )
    assert (store.head().schema.types, store.head().data_storage_version) == ([VECTOR], "2.0")


def test_replace_schema_by_an_empty_result_needs_allow_empty(store):
    day(store, "1", [1])
    empty = pa.schema({"w": pa.string()}).empty_table()
    with pytest.raises(JobError, match="would remove 1 row .*allow_empty"):
        write(store, empty, Overwrite(replace_schema=True))
    write(store, empty, Overwrite(replace_schema=True, allow_empty=True))
    assert store.head().to_table().equals(empty)


def test_replace_schema_commits_only_after_the_head_that_it_has_checked(store, before_commit):
    day(store, "1", [1])
    before_commit(lambda: day(store, "2", [2]), store.uri)
    with pytest.raises(JobError, match="Superseded"):
        write(store, pa.table({"w": ["x"]}), Overwrite(replace_schema=True))
    assert values(store) == [1, 2]
    before_commit(lambda: store.head().create_scalar_index("v", "BTREE"), store.uri)
    assert write(store, pa.table({"w": ["x"]}), Overwrite(replace_schema=True)).dropped_indexes == ["v_idx"]
