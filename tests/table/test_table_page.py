"""What a table's page says, and what each run says that it has changed."""

import re
from dataclasses import replace
from datetime import date, datetime

import lance
import pyarrow as pa
import pytest
from pydantic import TypeAdapter

from airflow_lance.report import kept
from airflow_lance.report.summary import Look
from airflow_lance.report.table_page import render_table
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import JobError
from lance_late_fetch.runner import Runner
from lance_late_fetch.spec.attempt import Attempt
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.spec.status import PartitionStatus, Run, State, TableStatus
from lance_late_fetch.table.store import Store
from tests.support import runs
from tests.support.days import Days, day
from tests.support.tasks import context


def task(dag="d", run_id="r"):
    return {"dag_id": dag, "task_id": "t", "run_id": run_id, "map_index": -1}


def status_of(store, column="ds"):
    job = Job(Query({}, frame="rows"), runs.target(store, {column: "x"}))
    return Runner(job, Credentials(target=store.options)).status()


def cells_of(page):
    return re.findall(r'<a class="cell[^>]*title="[-\d :]*: ([^".]*)', page)


def fail(_):
    raise JobError("A private value")


def test_each_kind_of_day_is_marked_and_has_a_remedy_in_a_file(tmp_path):
    (days := Days(tmp_path)).append(0, 2, 3, 5, 6)
    days.backfill([0, 1, 2, 3], attempt=Attempt(run=task(run_id="first")))
    days.backfill([5], attempt=Attempt(run={"user": "u"}))
    for number in (0, 6):
        with pytest.raises(JobError):
            days.run(days.job([number], skip=False, attempt=Attempt(run=task(run_id="bad"))), query=fail)
    days.append(2, 5)
    lance.dataset(days.target).delete("n = 4")

    def page():
        return render_table(Runner(days.job([]), Credentials()).status())

    assert cells_of(page()) == [
        *("2 rows, failed", "0 rows, empty", "2 rows, out of date", "1 row, edited"),
        *("0 rows, missing", "2 rows, out of date", "0 rows, failed"),
    ]
    for remedy in (
        "Open the log of d.t (bad)",
        "In the run d first, clear the task that pinned",
        "that command",
    ):
        assert remedy in page()
    assert [
        anchor for anchor in re.findall('href="(.*?)"', page()) if f'id="{anchor[1:]}"' not in page()
    ] == []
    assert days.backfill([0, 6], attempt=Attempt(run=task(run_id="mended"))) == [6]
    assert cells_of(page())[::6] == ["2 rows", "2 rows"]


@pytest.mark.parametrize(
    ("values", "grain", "cells", "missing"),
    [
        ([date(2026, month, 1) for month in (1, 2, 12)], "month", 12, "ds=2026-03-01..2026-11-01"),
        (["2026-01-05", "2026-01-12", "2026-01-26"], "week", 4, "ds=2026-01-19"),
        ([datetime(2026, 1, 1, hour) for hour in (3, 4, 6)], "hour", 4, "ds=2026-01-01 05:00:00"),
    ],
)
def test_table_has_its_own_grain(tmp_path, values, grain, cells, missing):
    table = lance.write_dataset(pa.table({"ds": values}), tmp_path / "t")
    page = render_table(status := status_of(Store.at(table.uri)))
    assert status.describe(["missing"]) == [f"Missing: {missing}."]
    assert (f"Rows per {grain}" in page, len(cells_of(page))) == (True, cells)


def test_year_of_hours_shows_the_last_days_and_those_that_need_a_look():
    hours = [{"ds": day(n // 24), "hour": f"{n % 24:02}"} for n in range(365 * 24)]
    states = {30: State.MISSING}
    partitions = [PartitionStatus(each, 1, states.get(n, State.UP_TO_DATE)) for n, each in enumerate(hours)]
    status = TableStatus("/t", 1, 1, 1, "2027-01-01T00:00:00+00:00", ["ds", "hour"], partitions, "/t", [])
    assert len(cells_of(render_table(status))) == 61 * 24


def test_stray_date_does_not_swamp_the_calendar(tmp_path):
    store = Store.at(str(tmp_path / "t"))
    for ds in ("1970-01-01", "2026-01-01", "2026-01-03"):
        runs.published(store, "run", {"ds": ds})
    assert (status := status_of(store)).having(State.MISSING) == [{"ds": "2026-01-02"}]
    assert "<b>3</b>partitions" in render_table(status)


def test_other_partitions_are_a_list_in_which_text_stays_text(tmp_path):
    store, markup = Store.at(str(tmp_path / "<i>t")), '"><script>alert(1)</script>'
    runs.published(store, markup, {"lang": markup})
    page = render_table(status_of(store, "lang"))
    assert page.count("&lt;script&gt;alert(1)") == 4  # the partition and its user, in both lists
    assert not re.search('<script|<i>t|class="cells"', page)


@pytest.mark.parametrize(
    "value", [lambda n: date(2026, 1, 1 + n), lambda n: datetime(2026, 1, 1, n), bool, int, str]
)
def test_rows_that_no_run_has_published_are_counted(tmp_path, value):
    values = [value(n // 3) for n in range(30)] + [None, value(0)]
    table = lance.write_dataset(pa.table({"ds": values, "n": range(32)}), tmp_path / "t", max_rows_per_file=3)
    table.delete("n IN (4, 6, 7, 8)")
    expected = table.to_table().group_by("ds").aggregate([([], "count_all")])["count_all"].to_pylist()
    assert sorted(p.rows for p in status_of(Store.at(table.uri)).partitions if p.rows) == sorted(expected)


def test_page_reads_no_data_file_that_is_known(proxied, proxy):
    rows = pa.concat_tables(runs.data("owner", ds=day(n)) for n in range(20))
    lance.write_dataset(
        rows, proxied.uri, max_rows_per_file=runs.ROWS, storage_options=proxied.storage_options
    )
    runs.published(proxied, "run", {"ds": day(3)})
    status_of(proxied)
    proxy.seen.clear()
    assert [each.rows for each in status_of(proxied).partitions] == [runs.ROWS] * 20
    assert [request.path for request in proxy.seen if "/data/" in request.path] == []


def test_ten_years_are_small_in_airflows_database(monkeypatch):
    runs_ = [Run(task(run_id=f"scheduled__{day(n)}T00:00:00+00:00"), 1, n + 1) for n in range(3653)]
    partitions = [
        PartitionStatus({"ds": day(n)}, 10**6 + n**2 % 99_991, State.UP_TO_DATE, n + 1, published_by=run)
        for n, run in enumerate(runs_)
    ]
    status = TableStatus("/t", 3653, 10**9, 10**12, "2036-01-01T00:00:00+00:00", ["ds"], partitions, "/t", [])
    stored = []
    monkeypatch.setattr(kept, "_set_xcom", lambda _, value, __: stored.append(value))
    kept.keep_table(status, Look.RUN, context())
    assert (len(stored[0]["packed"]) < 100_000, len(str(stored[1])) < 1000) == (True, True)
    assert TypeAdapter(TableStatus).validate_json(kept.unpacked(stored[0]["packed"])) == status
    assert len(cells_of(render_table(status))) == 3653


def test_receipt_counts_rows_also_if_its_try_died_at_the_commit(store):
    counts = lambda receipt: (receipt.rows_added, receipt.rows_removed, receipt.total_rows)  # noqa: E731
    assert counts(runs.published(store, "one", runs.DAY_A)) == (6, 0, 6)
    assert counts(runs.published(store, "one", {"ds": "b"}, rows=2)) == (2, 0, 8)
    receipt = runs.published(store, "two", runs.DAY_A, rows=3)
    assert "Added 3 rows and removed 6; the table has 5." in receipt.summary()
    entry = (log := ReceiptLog(store)).entries()[-1]
    log.store_entry(
        replace(entry, receipt=replace(receipt, target_version=None, rows_removed=0, total_rows=None))
    )
    runs.published(store, "later", {"ds": "c"})
    assert counts(ReceiptLog(store).receipt_of(receipt.run_key)) == (3, 6, 5)
