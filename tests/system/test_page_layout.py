"""The pages hold at real sizes, in Chromium. The figures are made up, because no test can write that many rows."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from airflow.providers.standard.operators.empty import EmptyOperator

from airflow_lance.report import kept
from airflow_lance.report.contents import before_a_job, with_backfill
from airflow_lance.report.summary import Look, key_of
from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.backfilled import Backfilled
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.status import PartitionStatus, RecentRun, Run, State, TableStatus
from tests.support.browser import browser_page, look_at
from tests.support.days import day
from tests.support.site import Site

pytestmark = pytest.mark.slow

ROWS = 900_000_000
TASK = {"dag_id": "dedupe_crawl", "task_id": "dedupe", "run_id": "scheduled__2026-04-30", "map_index": -1}
PIN = TASK | {"task_id": "pin"}
CRAWL = {"crawl": {"uri": "s3://lake/crawl.lance", "version": 412}}
#: A week is out of date.
STATES = dict.fromkeys(range(26, 33), State.OUT_OF_DATE) | {47: State.MISSING, 75: State.EDITED}


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch)
    start(site, PIN)
    return site


def start(site, task):
    return site.start(EmptyOperator(task_id=task["task_id"]), task["dag_id"], task["run_id"])


def show(page, site, address, name, folder):
    """Chromium gets the page from this process, and asks no server."""
    html = site.open(address).html
    page.route("**/*", lambda route: route.fulfill(body=html, content_type="text/html"))
    page.goto("http://127.0.0.1/")
    look_at(page, name, folder)


def record(site, name, values, states=STATES, task=TASK, hours_ago=0.2):
    """Keeps a table's page, and returns its address."""
    chance, run = random.Random(1), Run(task, 1, 130)
    partitions = []
    for number, value in enumerate(values):
        state = states.get(number, State.UP_TO_DATE)
        rows = 0 if number == 60 else int(ROWS * chance.uniform(0.8, 1.15))
        each = PartitionStatus({"ds": value}, rows, state, 130, changed=["crawl"], published_by=run)
        if state is State.MISSING:
            each = PartitionStatus({"ds": value}, 0, state)
        partitions.append(replace(each, failed=run if number == 118 else None))
    rows, uri = sum(each.rows for each in partitions), f"s3://lake/{name}.lance"
    now = (datetime.now(UTC) - timedelta(hours=hours_ago)).isoformat()
    last = RecentRun(task, 1, 130, now, f"ds={values[-2]}", ROWS, 0, rows, CRAWL)
    context = start(site, task)
    kept.keep_task(uri, {"crawl": [PIN | {"renews": True}]}, context)
    kept.keep_table(
        TableStatus(uri, 130, rows, rows * 4200, now, ["ds"], partitions, uri, [last]), Look.RUN, context
    )
    return f"/table?key={key_of(uri)}"


@pytest.mark.parametrize(
    ("grain", "values"),
    [
        ("day", [day(n) for n in range(120)]),
        ("hour", [f"{day(n // 24)} {n % 24:02}:00:00" for n in range(72)]),
        ("week", [day(4 + 7 * n) for n in range(58)]),
        ("month", [f"{2024 + n // 12}-{n % 12 + 1:02}" for n in range(34)]),
    ],
)
def test_calendar(page, site, tmp_path, grain, values):
    show(page, site, record(site, "best", values), f"calendar-by-{grain}", tmp_path)
    assert page.locator(f".by-{grain} .cell").count() == len(values)


def test_list(page, site, tmp_path):
    record(site, "best", [day(n) for n in range(120)])
    for number, name in enumerate(
        ["embeddings", "first_seen", "a/folder/with/a_long_name/of_pages_by_language"]
    ):
        task = TASK | {"dag_id": f"make_{name.rpartition('/')[2]}"}
        record(site, name, [day(n) for n in range(25 + 2 * number)], task=task, hours_ago=20 * number)
    show(page, site, "/tables", "list", tmp_path)
    assert page.locator("tbody tr").count() == 4


def test_backfills_report(page, site, tmp_path):
    chance, uri = random.Random(1), "s3://lake/best.lance"
    empty = Receipt("replace_partition", uri, CRAWL, "", TASK, "", "", "", 1, "", late_columns=["html"])
    receipts = []
    for number in range(2, 20):
        rows = int(ROWS * chance.uniform(0.8, 1.15))
        counts = {"rows": rows, "rows_added": rows, "total_rows": rows + sum(each.rows for each in receipts)}
        sizes = {
            "late_bytes": rows * 25_000,
            "shuffle_bytes": rows * 60,
            "seconds": chance.uniform(1500, 2400),
        }
        receipts.append(
            replace(empty, partition={"ds": day(number)}, target_version=number, **counts, **sizes)
        )
    skipped = [({"ds": day(n)}, None) for n in range(2)]
    left = [{"ds": day(n)} for n in range(21, 31)]
    done = Backfilled(uri, receipts, skipped, failed={"ds": day(20)}, not_reached=left)
    error = JobError(f"ds={day(20)}: max_rows: the result has 1,912,004,118 rows, more than 1,500,000,000.")
    report = with_backfill(before_a_job(uri, error, may_have_launched=True), done)
    report = replace(report, run=TASK, try_number=1, sources=CRAWL, aftermath=done.aftermath())
    kept.keep_report(report, start(site, TASK))
    address = "/report?dag_id={dag_id}&run_id={run_id}&task_id={task_id}".format(**TASK)
    show(page, site, address, "backfill", tmp_path)
    assert page.locator(".badge").all_inner_texts() == ["slowest", "failed", "not reached"]
