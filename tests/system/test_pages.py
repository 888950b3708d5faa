"""The pages in Chromium, against a real Airflow whose API server has no keys of the store."""

import json
import os
import re
import shutil
from pathlib import Path

import lance
import pyarrow as pa
import pytest
from playwright.sync_api import expect

from tests.support import engine, s3
from tests.support.browser import sign_in, signed_in
from tests.support.days import day
from tests.support.services import Airflow, wait_for
from tests.support.tasks import lake_connection

pytestmark = pytest.mark.slow

#: A page is cut off at the side, has tiny text, or has a word that breaks in its middle.
FAULTS = """() => {
  const faults = document.documentElement.scrollWidth > innerWidth ? ["too wide"] : [];
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const node = texts.currentNode, range = new Range();
    if (node.data.trim() && parseFloat(getComputedStyle(node.parentElement).fontSize) < 12) faults.push(node.data);
    for (const word of node.data.matchAll(/(?<=^|\\s)[A-Za-z]+(?=\\s|$)/g)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (new Set([...range.getClientRects()].filter(box => box.width).map(box => box.top)).size > 1) faults.push(word[0]);
    }
  }
  return faults;
}"""


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, s3_endpoint):
    home = tmp_path_factory.mktemp("airflow")
    (home / "dags").mkdir()
    shutil.copy(Path(__file__).parents[1] / "dags" / "on_call.py", home / "dags")
    service = Airflow(home, AIRFLOW_CONN_LAKE=json.dumps(lake_connection(s3_endpoint)))
    with service.started(["on_call"]):
        yield service


def look_at(page, name, folder):
    """Checks a page wide and narrow, light and dark. LANCE_TEST_SCREENSHOTS names a folder for the pictures."""
    for theme, paper in (("dark", "rgb(21, 25, 32)"), ("light", "rgb(255, 255, 255)")):
        page.emulate_media(color_scheme="light" if theme == "dark" else "dark")  # Airflow's own choice wins
        page.evaluate(f"localStorage.theme = '{theme}'")
        page.reload()
        expect(page.locator("body")).to_have_css("background-color", paper)
        for width in (375, 1100):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(FAULTS) == []
            path = Path(os.environ.get("LANCE_TEST_SCREENSHOTS", folder), f"{name}-{theme}-{width}.png")
            page.screenshot(path=path, full_page=True)
    page.set_viewport_size({"width": 1400, "height": 1100})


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
        f"Failed: The backfill stopped at ds={day(32)}",
    ):
        assert line in log

    with signed_in(airflow) as page:
        assert page.evaluate("localStorage.theme = 'dark'")
        task = f"{airflow.url}/dags/on_call/runs/{run}/tasks/best/details"
        page.goto(task)
        expect(page.locator("html")).to_have_class(re.compile("dark"))  # the key that the pages follow
        for number, said in ((1, "Published 6 partitions"), (2, "The rest of the table is unchanged")):
            page.goto(f"{task}?try_number={number}")
            link = page.get_by_role("link", name="Run report")
            expect(link).to_have_attribute("href", re.compile(f"try_number={number}"))
            link.click()
            expect(page.locator("body")).to_contain_text(said)
            look_at(page, f"try-{number}", tmp_path)

        page.get_by_role("link", name="The table").click()
        titles = page.locator(".month .day").evaluate_all("days => days.map(day => day.title.slice(12))")
        assert titles == [
            *("300 rows", "420 rows", "0 rows, empty"),
            *("380 rows, out of date", "510 rows", "900 rows, failed"),
        ]
        look_at(page, "table", tmp_path)
        table = page.url
        page.locator(".month .day").first.click()
        expect(page.get_by_role("link", name="Details")).to_be_visible()
        assert page.url.endswith("/tasks/best?try_number=2")
        page.goto(task)
        expect(page.get_by_role("link", name="Table", exact=True)).to_have_attribute("href", table)

        for address, said in (
            (table.replace("=best", "=pin"), "Nothing is known"),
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
