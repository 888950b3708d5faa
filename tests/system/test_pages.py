"""The pages in Chromium, against a real Airflow whose API server has no keys of the store."""

import json
import re
import shutil
from pathlib import Path

import lance
import pyarrow as pa
import pytest
from playwright.sync_api import expect

import lance_late_fetch
from lance_late_fetch.spec.status import State
from tests.support import engine, s3
from tests.support.browser import look_at, screenshot, sign_in, signed_in
from tests.support.days import day
from tests.support.services import Airflow, wait_for
from tests.support.tasks import lake_connection

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, s3_endpoint):
    home = tmp_path_factory.mktemp("airflow")
    (home / "dags").mkdir()
    for name in ("on_call.py", "chain.py"):
        shutil.copy(Path(__file__).parents[1] / "dags" / name, home / "dags")
    service = Airflow(
        home,
        AIRFLOW_CONN_LAKE=json.dumps(lake_connection(s3_endpoint)),
        AIRFLOW__CORE__AUTH_MANAGER="tests.support.auth.OwnDagOnly",
        AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS="admin:admin,cleaning:viewer",
    )
    with service.started(["on_call", "cleaning", "counting", "watching"]):
        yield service


def test_an_empty_a_failed_and_a_late_day_and_a_clear(airflow, s3_endpoint, tmp_path):
    lake, options = s3.new_bucket(s3_endpoint), {"storage_options": s3.storage_options(s3_endpoint)}
    tables = {"source": f"{lake}/crawl.lance", "target": f"{lake}/best.lance"}

    def crawl(rows_by_day):
        pages = [
            {"id": n, "ds": day(number), "score": 0.5, "html": engine.page(n)}
            for number, rows in rows_by_day.items()
            for n in range(rows)
        ]
        lance.write_dataset(pa.Table.from_pylist(pages), tables["source"], mode="append", **options)

    crawl({27: 300, 28: 420, 30: 380, 31: 510, 32: 900})
    run = airflow.trigger("on_call", first=day(27), last=day(32), **tables)
    assert airflow.finished("on_call", run) == "success"
    crawl({30: 450})
    airflow.api("variables", {"key": "most_rows", "value": "600"})
    airflow.clear("on_call", run, "best")
    wait_for(lambda: airflow.tries("on_call", run, "best") == 2, "the second try")
    assert airflow.finished("on_call", run) == "failed"
    log = airflow.log("on_call", run, "best")
    for line in (
        f"No rows: ds={day(29)}",
        "crawl has moved on",
        f"Failed: ds={day(32)}: max_rows",
    ):
        assert line in log

    with signed_in(airflow) as page:
        assert page.evaluate("localStorage.theme = 'dark'")
        task = f"{airflow.url}/dags/on_call/runs/{run}/tasks/best/details"
        page.goto(task)
        expect(page.locator("html")).to_have_class(re.compile("dark"))  # the key that the pages follow
        page.set_viewport_size({"width": 1280, "height": 800})
        page.goto(task.removesuffix("/details"))
        page.get_by_text("Failed: ").first.scroll_into_view_if_needed()
        screenshot(page, "log", tmp_path)
        for number, said in ((1, "Published 6 partitions"), (2, "The rest of the table is unchanged")):
            page.goto(f"{task}?try_number={number}")
            link = page.get_by_role("link", name="Run report")
            expect(link).to_have_attribute("href", re.compile(f"try_number={number}"))
            link.click()
            expect(page.locator("body")).to_contain_text(said)
            look_at(page, f"try-{number}", tmp_path)

        page.get_by_role("link", name="The table").click()
        titles = page.locator(".cell").evaluate_all(
            "days => days.map(day => day.title.slice(12).split('.')[0])"
        )
        assert titles == [
            *("300 rows", "420 rows", "0 rows, empty"),
            *("380 rows, out of date", "510 rows", "900 rows, failed"),
        ]
        look_at(page, "table", tmp_path)
        page.locator(".cell").first.click()
        expect(page.get_by_role("link", name="Details")).to_be_visible()
        assert page.url.endswith("/tasks/best?try_number=2")
        page.goto(task)
        page.get_by_role("link", name="Table", exact=True).click()
        expect(page.locator("h1")).to_have_text(tables["target"])
        table = page.url

        for address, said in (
            (table.replace("run_id=", "run_id=another"), "Nothing is known"),
            (table.split("?")[0], "no such"),
        ):
            assert page.goto(address).status == 404
            expect(page.locator("h1")).to_contain_text(said)
        page.context.clear_cookies()
        assert page.goto(table).status == 401
        look_at(page, "signed-out", tmp_path)
        page.get_by_role("link", name="Sign in").click()
        sign_in(page)
        expect(page.locator("h1")).to_have_text(tables["target"])


def test_late_rows_are_fixed_in_three_tables_by_the_pages_own_advice(airflow, tmp_path):
    lake = airflow.home / "lake"

    def crawl(*days, first=0):
        rows = [
            {"id": first + n, "ds": day(d), "score": 0.5, "html": engine.page(n)}
            for d in days
            for n in range(50)
        ]
        lance.write_dataset(pa.Table.from_pylist(rows), lake / "crawl.lance", mode="append")

    crawl(0, 1)
    for dag in ("cleaning", "counting"):
        assert airflow.finished(dag, airflow.trigger(dag)) == "success"
    crawl(1, first=1000)
    assert airflow.finished("watching", airflow.trigger("watching")) == "failed"  # as its schedule would

    with signed_in(airflow) as page:
        frame = page.frame_locator("iframe")

        def open_list():
            page.get_by_role("link", name="Home").first.click()
            page.get_by_role("link", name="Lance tables").click()
            expect(frame.locator("h1")).to_have_text("Lance tables")
            return frame.locator("tr", has_text=str(lake))

        def follow_advice():
            """Returns the task that it has cleared."""
            link = frame.locator("#out-of-date a")
            advice = link.inner_text()
            screenshot(page, f"in-airflow-{advice.split()[0]}", tmp_path)
            tries = "SELECT sum(try_number) FROM task_instance"
            before = airflow.query(tries)
            link.click()
            frame.get_by_role("button", name=re.compile("Clear Task Instance|to clear$")).click()
            expect(frame.get_by_role("dialog")).to_contain_text("Affected Tasks")
            screenshot(page, "in-airflow-clear", tmp_path)
            frame.get_by_role("button", name="Confirm").click()
            wait_for(lambda: airflow.query(tries) != before, "the clear", 60)
            wait_for(lambda: not airflow.query("SELECT 1 FROM dag_run WHERE end_date IS NULL"), "the run")
            return advice.split()[0]

        expect(open_list().filter(has_text="1 out of date")).to_have_count(3)
        assert "allow-top-navigation" not in page.locator("iframe").get_attribute("sandbox")
        screenshot(page, "in-airflow-list", tmp_path)
        frame.get_by_role("link", name="counts.lance").click()
        frame.locator("#out-of-date a").click()
        expect(frame.locator("h1")).to_have_text(f"{lake}/clean.lance")
        assert follow_advice() == "cleaning.pin_crawl"
        open_list().first.get_by_role("link").click()
        expect(frame.locator("h1")).to_have_text(f"{lake}/unique.lance")
        assert follow_advice() == "counting.pin_clean"

        expect(open_list()).to_have_count(4)
        expect(open_list().locator(".badge, .warn")).to_have_count(0)
        assert lance.dataset(lake / "counts.lance").to_table().sort_by("ds")["pages"].to_pylist() == [50, 100]
        for name in ("clean", "unique", "counts"):
            assert len(lance_late_fetch.status(lake / f"{name}.lance").having(State.UP_TO_DATE)) == 2

        page.context.clear_cookies()
        page.goto(airflow.url)
        sign_in(page, "cleaning")
        expect(open_list().get_by_role("link")).to_have_text([f"{lake}/clean.lance", f"{lake}/crawl.lance"])
        screenshot(page, "in-airflow-viewer", tmp_path)
        frame.get_by_role("link", name="clean.lance").click()
        expect(frame.locator("h1")).to_have_text(f"{lake}/clean.lance")
        assert not re.search("unique|count|watching", frame.locator("body").inner_html())
