"""Upserts, beside other writers and out of order."""

import multiprocessing
from datetime import date, datetime, timedelta
from decimal import Decimal

import lance
import pyarrow as pa
import pytest

from lance_late_fetch import runner
from lance_late_fetch.errors import JobError, Superseded
from lance_late_fetch.maintenance import maintain
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import Upsert
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store
from tests.support import runs
from tests.support.changes import compare_with_lance, delete, staged, upsert, upsert_job, values, writers
from tests.support.without_spark import LocalLauncher

PROCESSES = multiprocessing.get_context("forkserver")


@pytest.fixture(params=[False, True], ids=["", "stable ids"])
def table(request, tmp_path):
    lance.write_dataset(
        values("old", range(4)), tmp_path / "t", max_rows_per_file=2, enable_stable_row_ids=request.param
    )
    return Store.at(str(tmp_path / "t"))


def test_upserts_and_deletes_equal_lances(tmp_path, share):
    for seed in range(share(16)):
        compare_with_lance(tmp_path / str(seed), seed)


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([2**64 - 1, 2**64 - 2], pa.uint64()),
        pa.array([1, 2], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array([date(2026, 1, 1), date(2026, 1, 2)]),
        pa.array([datetime(2026, 1, 1), datetime(2026, 1, 2)]),
        pa.array([Decimal("1.10"), Decimal("1.11")]),
        pa.array([b"\xff\x00", b"\xff\x01"], pa.binary(2)),
        pa.array(["a", "A"], pa.large_string()),
        pa.array(["", " "]).dictionary_encode(),
        pa.array([True, False]),
    ],
    ids=lambda keys: str(keys.type),
)
def test_keys_are_equal_only_if_their_values_are(tmp_path, keys):
    store = Store.at(lance.write_dataset(pa.table({"k": keys, "writer": ["old"] * 2}), tmp_path).uri)
    assert upsert(store, pa.table({"K": keys[1:], "writer": ["new"]})).rows_removed == 1
    assert store.head().to_table()["writer"].to_pylist() == ["old", "new"]


@pytest.mark.parametrize(
    ("rows", "options", "error"),
    [
        (values("new", [1]).select(["k"]), {}, "lacks 'writer' .* would wipe"),
        (values("new", [1]), {"key": ["kk"]}, "no key column 'kk'"),
        (values("new", [1, 1]), {}, "needs a key"),
        (
            values("new", [1]).append_column("f", [[0.5]]),
            {"key": ["f"], "merge_schema": True},
            "has no key column 'f'",
        ),
    ],
)
def test_refusal_leaves_the_table_as_it_was(table, rows, options, error):
    files = table.list("data")
    with pytest.raises(JobError, match=error):
        upsert(table, rows, **options)
    assert (table.head().version, table.list("data")) == (1, files)


def test_missing_column_may_be_nulled_and_a_new_one_added(table):
    upsert(table, pa.table({"k": [1, 9], "lang": ["en", "de"]}), missing_columns=" NULL", merge_schema=True)
    assert table.head().to_table(filter="k IN (0, 1, 9)").sort_by("k").to_pydict() == {
        "k": [0, 1, 9],
        "writer": ["old", None, None],
        "lang": [None, "en", "de"],
    }


def merge(store, rows):
    store.head().merge_insert("k").when_matched_update_all().when_not_matched_insert_all().execute(rows)


OTHERS = {
    "append": lambda store: lance.write_dataset(values("other", [1, 7]), store.uri, mode="append"),
    "insert by merge": lambda store: merge(store, values("other", [7])),
    "update by merge": lambda store: merge(store, values("other", [1])),
    "delete": lambda store: store.head().delete("k = 1"),
    "compaction": lambda store: store.head().optimize.compact_files(),
}


@pytest.mark.parametrize("other", OTHERS)
def test_upsert_comes_after_a_writer_that_gets_in_first(table, before_commit, other):
    run = staged(table, upsert_job(table), values("new", [1, 7]))
    before_commit(lambda: OTHERS[other](table), table.uri)
    run.commit()
    assert writers(table) == [(0, "old"), (1, "new"), (2, "old"), (3, "old"), (7, "new")]


def test_kept_column_has_the_value_that_it_has_at_the_commit(table, before_commit):
    run = staged(table, upsert_job(table, missing_columns="keep"), pa.table({"k": [1, 2]}))
    before_commit(lambda: merge(table, values("other", [1])), table.uri)
    run.commit()
    assert writers(table) == [(0, "old"), (1, "other"), (2, "old"), (3, "old")]


def test_column_that_is_added_meanwhile_is_not_wiped(table, before_commit):
    before_commit(lambda: table.head().add_columns({"twice": "k * 2"}), table.uri)
    with pytest.raises(JobError, match="lacks 'twice'"):
        upsert(table, values("new", [1]))


def test_earlier_upsert_of_a_key_gets_in_first(table, before_commit):
    earlier, later = (staged(table, upsert_job(table), values(name, [7])) for name in ("earlier", "later"))
    before_commit(earlier.commit, table.uri)
    assert (later.commit().rows_removed, writers(table)[4:]) == (1, [(7, "later")])


def test_two_upserts_create_the_table(tmp_path, before_commit):
    store = Store.at(str(tmp_path / "t"))
    earlier = staged(store, upsert_job(store), values("earlier", [1, 2]))
    before_commit(earlier.commit, store.uri)
    upsert(store, values("later", [2, 3]))
    assert writers(store) == [(1, "earlier"), (2, "later"), (3, "later")]


def race(store, barrier, name, outcomes):
    run = staged(store, upsert_job(store), values(name, [1, 7, 10 + int(name)]))
    barrier.wait(120)
    try:
        outcomes.put((run.commit().target_version, name))
    except Superseded:
        outcomes.put(None)


def test_upserts_race_between_real_processes(table):
    barrier, outcomes = PROCESSES.Barrier(3), PROCESSES.Queue()
    for name in "012":
        PROCESSES.Process(target=race, args=(table, barrier, name, outcomes)).start()
    names = [name for _, name in sorted(filter(None, [outcomes.get(timeout=120) for _ in "012"]))]
    own = [(10 + int(name), name) for name in sorted(names)]
    assert writers(table) == [(0, "old"), (1, names[-1]), (2, "old"), (3, "old"), (7, names[-1]), *own]


LATER = {
    "upsert": lambda store, key: upsert(store, values("later", [key])),
    "delete": lambda store, key: delete(store, f"k = {key}"),
}


@pytest.mark.parametrize("later", LATER)
def test_late_retry_commits_only_if_its_keys_differ(table, later):
    for run_key in ("same", "other"):
        staged(table, upsert_job(table, attempt=Attempt(run_key=run_key)), values("dies", [1]))
    LATER[later](table, 1)
    table.head().optimize.compact_files()
    before = writers(table)
    with pytest.raises(Superseded, match="All rows of this upsert are unpublished"):
        upsert(table, values("late", [1, 8]), attempt=Attempt(run_key="same", try_number=2))
    assert writers(table) == before
    upsert(table, values("late", [0, 9]), attempt=Attempt(run_key="other", try_number=2))
    assert writers(table) == [(0, "late"), *before[1:], (9, "late")]


def test_late_retry_fails_if_a_cleanup_hides_the_later_keys(table):
    staged(table, upsert_job(table, attempt=Attempt(run_key="run")), values("dies", [1]))
    delete(table, "k = 1")
    maintain(table, compaction={}, update_indexes=False, keep_versions_for=timedelta(0))
    with pytest.raises(Superseded):
        upsert(table, values("late", [1]), attempt=Attempt(run_key="run", try_number=2))


def test_late_replace_yields_only_to_a_change_in_its_partition(tmp_path):
    store = Store.at(str(tmp_path))
    for day in "ab":
        runs.published(store, "first", {"ds": day})
    a, b = (runs.staged(store, "late", {"ds": day}) for day in "ab")
    delete(store, "ds = 'a' AND n = 0")
    b.commit()
    with pytest.raises(Superseded):
        a.commit()
    assert runs.writers(store) == {("a", "first"): runs.ROWS - 1, ("b", "late"): runs.ROWS}


class Increments:
    def __init__(self, folder):
        self.source, self.target = Store.at(str(folder / "source")), Store.at(str(folder / "target"))

    def append(self, writer, keys):
        lance.write_dataset(values(writer, keys), self.source.uri, mode="append")
        return pin_version(self.source).starting("target")

    def run(self, pin, name, launcher=None, **attempt):
        attempt = Attempt(run={"dag_id": "dag", "task_id": "task", "run_id": name}, **attempt)
        job = Job(Query({"t": pin}, "SELECT * FROM t"), Target(self.target.table, Upsert(["k"])), attempt)
        return runner.run(job, Credentials(), launcher or LocalLauncher())


class Dies:
    def launch(self, job, credentials):
        raise OSError


def test_each_added_row_is_applied_once(tmp_path):
    series = Increments(tmp_path)
    first = series.append("first", [1, 2])
    series.run(first, "first")
    delete(series.target, "k = 1")
    second = series.append("second", [2, 3])
    assert (series.run(second, "second").rows, series.run(second, "again")) == (2, None)
    assert series.run(second, "second", try_number=2, is_cleared=True).rows == 2
    with pytest.raises(JobError, match="older rows over newer"):
        series.run(first, "first", try_number=2, is_cleared=True)
    for store in (series.source, series.target):
        maintain(store, compaction={}, update_indexes=False, keep_versions_for=timedelta(0))
    assert series.run(series.append("third", [3]), "third").rows == 1
    assert writers(series.target) == [(2, "second"), (3, "third")]
    assert series.target.head().schema.names == ["k", "writer"]


def test_late_retry_of_an_increment_never_undoes_a_delete(tmp_path):
    series = Increments(tmp_path)
    series.run(series.append("first", [1, 2]), "first")
    pin = series.append("second", [1])
    with pytest.raises(OSError):  # noqa: PT011
        series.run(pin, "second", Dies(), run_key="second")
    delete(series.target, "k = 1")
    with pytest.raises(Superseded):
        series.run(pin, "second", run_key="second", try_number=2)


def test_older_pin_never_replaces_a_key_from_a_newer_one(tmp_path):
    series = Increments(tmp_path)
    older = series.append("older", [1]).whole()
    series.source.head().update({"writer": "'newer'"})
    series.run(pin_version(series.source), "newer")
    with pytest.raises(Superseded, match="reads the older version"):
        series.run(older, "older")
