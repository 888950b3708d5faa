"""Which partitions count as up to date."""

import json
import random
from dataclasses import replace
from datetime import timedelta

import lance
import pyarrow as pa
import pytest
from click.testing import CliRunner

from airflow_lance.cli import main
from lance_late_fetch.freshness.record import PATH as RECORD
from lance_late_fetch.maintenance import maintain
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store
from tests.support.changes import delete
from tests.support.days import COPY, UNSEEN, Days, clean, day, numbers

ALL = range(4)


@pytest.fixture
def days(tmp_path):
    days = Days(tmp_path)
    days.append(0, 1)
    days.append(2, 3)
    assert days.backfill(ALL) == [0, 1, 2, 3]
    return days


def on(number):
    return f"ds = '{day(number)}'"


def compact(uri):
    lance.dataset(uri).optimize.compact_files()


SOURCE_CHANGES = {
    "nothing": (lambda days, table: None, []),
    "another day": (lambda days, table: days.append(7), []),
    "compaction": (lambda days, table: compact(days.source), []),
    "an index": (lambda days, table: table.create_scalar_index("n", "BTREE"), []),
    "late rows": (lambda days, table: days.append(1, 7), [1]),
    "late rows, compacted": (lambda days, table: (days.append(1, 7), compact(days.source)), [1]),
    "a delete": (lambda days, table: table.delete("n = 4"), [2]),
    "an update": (lambda days, table: table.update({"v": "1"}, "n = 0"), [0]),
    "a row that moves": (lambda days, table: table.update({"ds": repr(day(3))}, "n = 0"), [0, 3]),
    "a delete, restored": (
        lambda days, table: (table.delete("n = 4"), table.checkout_version(2).restore()),
        [],
    ),
    "a restore": (lambda days, table: table.checkout_version(1).restore(), [2, 3]),
    "a new column": (lambda days, table: table.add_columns(pa.field("more", pa.int8())), [0, 1, 2, 3]),
    "other files": (
        lambda days, table: lance.write_dataset(table.to_table(), days.source, mode="overwrite"),
        [0, 1, 2, 3],
    ),
}


@pytest.mark.parametrize("change", SOURCE_CHANGES)
def test_only_days_whose_rows_have_changed_run(days, change):
    apply, expected = SOURCE_CHANGES[change]
    apply(days, lance.dataset(days.source))
    if change == "a new column":
        lance.dataset(days.target).add_columns(pa.field("more", pa.int8()))
    assert days.backfill(ALL) == expected
    assert days.launcher.launches == bool(expected)
    assert days.rows() == [row for row in days.rows(days.source) if row[0] <= day(3)]
    assert days.backfill(ALL) == []


@pytest.mark.parametrize(
    "change", ["nothing", "another day", "compaction", "late rows", "late rows, compacted"]
)
def test_appends_and_a_compaction_are_recognised_behind_a_cleanup(days, change):
    apply, expected = SOURCE_CHANGES[change]
    apply(days, lance.dataset(days.source))
    compact(days.target)
    clean(days.source), clean(days.target)
    assert days.backfill(ALL) == expected


def test_in_doubt_it_runs(days, caplog):
    lance.dataset(days.source).delete("n = 4")
    days.append(7)
    clean(days.source)
    with caplog.at_level("INFO"):
        assert days.backfill(ALL) == [0, 1, 2, 3]
    assert "rows that it read from t may have changed" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"query": {"sql": "another"}},
        {"query": {"parameters": {"more": 1}}},
        {"query": {"code_version": "2"}},
        {"settings": "others"},
        {"merge_schema": True},
    ],
)
def test_another_job_runs_every_day_once(days, options):
    assert (days.backfill(ALL, **options), days.backfill(ALL, **options)) == ([0, 1, 2, 3], [])


def test_python_code_needs_a_code_version(days):
    def published(**query):
        return len(days.backfill([0], query={"transform": "tests.steps:unchanged", **query}))

    assert [published(), published(), published(code_version="1"), published(code_version="1")] == [
        1,
        1,
        1,
        0,
    ]


def test_daily_run_of_the_same_job_counts(days):
    days.append(4)
    days.daily(4)
    assert days.backfill(range(5)) == []


def with_pin(days, pin):
    """Runs a backfill as a task does that is cleared without its snapshot task."""
    job = days.job(ALL)
    result = days.run(replace(job, query=replace(job.query, sources={"t": pin}))).to_json()
    return numbers(result["published"]), numbers(result["left_out_of_date"])


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("change", ["late rows", "a delete", "a new column"])
def test_change_after_the_pin_leaves_its_day_out_of_date(days, change, is_recorded):
    pin = pin_version(Store.at(days.source))
    apply, expected = SOURCE_CHANGES[change]
    apply(days, lance.dataset(days.source))
    if is_recorded:
        days.backfill([])
    assert (with_pin(days, pin), days.launcher.launches) == (([], expected), 0)
    assert days.backfill(ALL, merge_schema=change == "a new column") == expected


def test_change_before_the_pin_runs_whatever_came_after_it(days):
    days.append(1)
    pin = pin_version(Store.at(days.source))
    days.append(1, 2)
    days.backfill([])
    assert with_pin(days, pin) == ([1], [2])


def test_old_pin_undoes_no_later_run_unless_its_version_was_chosen(days):
    pin = pin_version(Store.at(days.source))
    days.append(1, 2)
    days.backfill(ALL)
    assert (with_pin(days, pin), states(days.target)) == (([], []), {"up to date"})
    days.append(2)
    assert with_pin(days, pin) == ([], [2])
    assert with_pin(days, replace(pin, chosen=True)) == ([1, 2], [])


def test_new_table_with_fewer_versions_is_no_old_pin(days):
    lance.LanceDataset.drop(days.source)
    days.append(*ALL)
    pin = pin_version(Store.at(days.source))
    days.append(7), days.append(7)
    assert with_pin(days, pin) == ([0, 1, 2, 3], [])


def test_secret_stays_out_of_the_receipt(tmp_path):
    days = Days(tmp_path, type(COPY)(t="`ds` = :ds"))
    days.append(0)
    days.query = type(COPY)(t="`ds` != 'hunter2'")
    days.backfill([0], query={"has_secrets": True})
    assert [path for path in tmp_path.rglob("*.json") if "hunter2" in path.read_text()] == []


def states(uri, *options):
    listed = json.loads(CliRunner().invoke(main, ["status", uri, "--json", *options]).stdout)["partitions"]
    return {each["state"] for each in listed}


def test_dropped_column_is_an_edit_even_if_it_is_added_again(days):
    table = lance.dataset(days.target)
    table.drop_columns(["v"])
    table.add_columns(pa.field("v", pa.int64()))
    assert (days.backfill(ALL), states(days.target)) == ([], {"edited"})


def maintained(uri):
    maintain(Store.at(uri), compaction={}, update_indexes=False, keep_versions_for=timedelta(0))


def drop_and_add(table):
    table.drop_columns(["v"])
    table.add_columns(pa.field("v", pa.int64()))


def swap_names(table):
    for old, new in (("n", "spare"), ("v", "n"), ("spare", "v")):
        table.alter_columns({"path": old, "name": new})


def drop_compact_and_add(table):
    """The new column gets the old one's field id."""
    table.drop_columns(["v"])
    table.optimize.compact_files()
    table.add_columns(pa.field("v", pa.int64()))


@pytest.mark.parametrize("afterwards", [str, maintained, clean], ids=["kept", "maintenance", "cleanup"])
@pytest.mark.parametrize("change", [drop_and_add, drop_compact_and_add])
def test_column_that_is_dropped_and_added_again_is_a_change(days, change, afterwards):
    change(lance.dataset(days.source))
    afterwards(days.source)
    assert "up to date" not in states(days.target)
    assert (days.backfill(ALL), days.rows()) == ([0, 1, 2, 3], days.rows(days.source))


def test_columns_that_swap_names_in_the_target_are_a_change_behind_maintenance(tmp_path):
    days = Days(tmp_path, UNSEEN)
    days.append(0, 1)
    days.backfill([0, 1])
    swap_names(lance.dataset(days.target))
    maintained(days.target)
    assert days.backfill([1]) == [1]


def test_column_that_nobody_read_is_no_change_behind_maintenance(tmp_path):
    days = Days(tmp_path, UNSEEN)
    days.append(0, 1)
    days.backfill([0, 1])
    lance.dataset(days.target).add_columns(pa.field("more", pa.int8()))
    maintained(days.target)
    assert days.backfill([0, 1]) == []


def test_status_sees_a_column_that_the_source_has_gained(days):
    lance.dataset(days.source).add_columns(pa.field("more", pa.int8()))
    assert states(days.target) == {"out of date"}


def test_value_that_is_rewritten_in_place_is_an_edit(days):
    table = lance.dataset(days.target)
    updated, fields = table.get_fragments()[1].update_columns(pa.table({"n": [2], "v": [9]}), "n")
    operation = lance.LanceOperation.Update(updated_fragments=[updated], fields_modified=fields)
    lance.LanceDataset.commit(days.target, operation, read_version=table.version)
    assert (days.backfill(ALL), numbers(days.outcome.to_json()["edited"])) == ([], [1])


def test_status_by_other_columns_credits_no_run(days):
    assert (states(days.target, "--by", "n"), states(days.target, "--by", "ds", "--by", "n")) == (
        {"unchecked"},
        {"up to date"},
    )


def test_takedown_that_is_purged_runs_only_its_day_and_brings_no_row_back(days):
    delete(Store.at(days.source), "n = 4")
    delete(Store.at(days.target), "n = 0")
    assert days.backfill(ALL) == [2]
    for uri in (days.source, days.target):
        maintain(Store.at(uri), compaction={}, update_indexes=True, keep_versions_for=None, purge=True)
    assert (days.backfill(ALL), numbers(days.outcome.to_json()["edited"])) == ([], [0])


@pytest.mark.parametrize("edit", ["some rows", "all rows", "an update"])
def test_edited_day_is_left_until_its_input_changes(days, edit):
    table = lance.dataset(days.target)
    table.update({"v": "1"}, "n = 2") if edit == "an update" else table.delete(
        "n = 2" if edit == "some rows" else on(1)
    )
    edited = days.rows()
    for step in (lambda: None, lambda: compact(days.target), lambda: clean(days.target)):
        step()
        assert (days.backfill(ALL), numbers(days.outcome.to_json()["edited"]), days.rows()) == (
            [],
            [1],
            edited,
        )
    days.append(1)
    assert (days.backfill(ALL), days.outcome.to_json()["edited"]) == ([1], [])


def test_columns_that_others_add_are_no_change(tmp_path):
    days = Days(tmp_path, UNSEEN)
    days.append(*ALL)
    days.backfill(ALL)
    lance.dataset(days.target).add_columns({"twice": "n * 2"})
    assert (days.backfill(ALL), days.outcome.to_json()["edited"]) == ([], [])


@pytest.mark.parametrize("cleaned", [False, True])
def test_day_that_a_restore_took_back_runs_again(days, cleaned):
    lance.dataset(days.target, version=2).restore()
    cleaned and clean(days.target)
    assert days.backfill(ALL) == [2, 3]


def test_target_that_was_overwritten_runs_again(days):
    lance.write_dataset(lance.dataset(days.target).to_table(limit=1), days.target, mode="overwrite")
    assert days.backfill(ALL) == [0, 1, 2, 3]


def test_day_that_is_published_again_makes_the_days_that_read_it_run(tmp_path):
    days = Days(tmp_path, UNSEEN)
    days.append(*ALL)
    days.backfill(ALL)
    days.append(1, n=6)
    assert days.backfill(ALL) == [1, 2, 3]
    assert [row[0] for row in days.rows() if row[1] == 6] == [day(1)] * 2
    assert days.backfill(ALL) == []


@pytest.mark.parametrize("damage", ["lost", "cut short"])
def test_record_only_saves_work(days, tmp_path, damage):
    record = tmp_path / "target.lance" / RECORD
    record.unlink() if damage == "lost" else record.write_bytes(record.read_bytes()[:40])
    days.append(2)
    assert days.backfill(ALL) == [2]


@pytest.mark.parametrize("cleanup", ["all but two weeks", "all but the latest", "maintenance"])
@pytest.mark.long
def test_quarter_recomputes_only_its_late_days(tmp_path, cleanup, share):
    days, late, recomputed = Days(tmp_path), {20: 3, 48: 46, 85: 31}, []
    length = share(91) if cleanup == "all but two weeks" else 22
    late = {today: arrived for today, arrived in late.items() if today < length}
    for today in range(length):
        days.append(today, *([late[today]] if today in late else []))
        for uri in (days.source, days.target) if today % 7 == 6 else ():
            if cleanup == "maintenance":
                maintain(Store.at(uri), compaction={}, update_indexes=False, keep_versions_for=timedelta(0))
            else:
                compact(uri)
                clean(uri, 18 if cleanup == "all but two weeks" else 1)
        *again, new = days.backfill(range(today + 1))
        recomputed += again
        assert new == today
    assert (recomputed, days.rows()) == (list(late.values()), days.rows(days.source))


def random_step(days, chance):
    table, some_day = lance.dataset(days.source), chance.randrange(6)
    step = chance.choice(
        ["append"] * 3
        + ["update", "rewrite", "delete", "compact", "restore", "clean", "recreate"]
        + ["maintain", "columns"] * 2
    )
    row = f"n % 5 = {chance.randrange(5)} AND {on(some_day)}" if chance.random() < 0.7 else on(some_day)
    if step == "append":
        days.append(some_day, chance.randrange(6), n=chance.choice([None, chance.randrange(8)]))
    elif step == "update":
        table.update(chance.choice([{"v": "v + 1"}, {"ds": repr(day(chance.randrange(6)))}]), row)
    elif step == "rewrite":  # in place, by a new file for one column
        values = pa.table({"n": [chance.randrange(8)], "v": [chance.randrange(100)]})
        table.merge_insert("n").when_matched_update_all().execute(values)
    elif step == "delete":
        table.delete(row)
    elif step == "compact":
        table.optimize.compact_files(target_rows_per_fragment=chance.choice([6, 1000]))
    elif step == "restore":
        table.checkout_version(chance.choice(table.versions())["version"]).restore()
    elif step == "clean":
        clean(days.source, chance.choice([1, 3]))
    elif step == "maintain":
        maintained(days.source)
    elif step == "columns":
        chance.choice([drop_and_add, drop_compact_and_add, swap_names])(table)
        if chance.random() < 0.5:
            maintained(days.source)
    elif chance.random() < 0.2:
        lance.LanceDataset.drop(days.source)
        days.append(some_day)


def check_history(folder, seed):
    """Returns how many days were skipped."""
    chance, skipped = random.Random(seed), 0
    days = Days(folder, chance.choice([COPY, UNSEEN]), enable_stable_row_ids=chance.random() < 0.5)
    days.append(*range(5))
    for number in range(5):
        days.backfill(range(5))
        skipped += len(days.outcome.skipped)
        days.backfill(range(5), skip=False, target=(plain := str(folder / f"plain{number}.lance")))
        assert days.rows() == days.rows(plain)
        for _ in range(chance.randrange(1, 5)):
            random_step(days, chance)
        if chance.random() < 0.2:
            compact(days.target), clean(days.target)
        elif chance.random() < 0.3:
            maintained(days.target)
    return skipped


@pytest.mark.long
def test_any_history_leaves_what_a_full_backfill_leaves(tmp_path, share):
    assert sum(check_history(tmp_path / str(seed), seed) for seed in range(share(12))) > share(20)


def test_status_lists_each_partition(days):
    days.append(1, 5, 6)
    days.backfill([6])
    table = lance.dataset(days.target)
    table.delete("n = 4")
    lance.write_dataset(lance.dataset(days.source).to_table(filter=on(5)), days.target, mode="append")
    found = json.loads(CliRunner().invoke(main, ["status", days.target, "--json"]).stdout)
    assert [(each["rows"], each["state"], each["version"]) for each in found["partitions"]] == [
        (2, "up to date", 1),
        (2, "out of date", 2),
        (1, "edited", 3),
        (2, "up to date", 4),
        (0, "missing", None),
        (2, "unrecorded", None),
        (2, "up to date", 5),
    ]
    assert (found["rows"], numbers(found["missing"]), numbers(found["out_of_date"])) == (11, [4], [1])
    lines = CliRunner().invoke(main, ["status", days.target + "/"]).stdout.splitlines()
    assert f"from t={days.source}@2" in lines[1]
    assert lines[-2:] == [f"Missing: ds={day(4)}.", f"Out of date: ds={day(1)}."]
