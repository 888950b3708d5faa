"""Chromium on Airflow's UI."""

import contextlib
import os
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.support.services import PASSWORD

QUIET_BROWSER = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]

#: A page is cut off at the side, has a day that does not fit, has tiny text, or has a word that breaks in its middle.
FAULTS = """() => {
  const faults = document.documentElement.scrollWidth > innerWidth ? ["too wide"] : [];
  for (const cell of document.querySelectorAll(".cell")) {
    const box = cell.getBoundingClientRect(), month = cell.closest("section").getBoundingClientRect();
    if (cell.scrollWidth > cell.clientWidth || box.right > Math.min(month.right, innerWidth) + 1) faults.push(cell.title);
  }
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


@contextlib.contextmanager
def browser_page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "These tests need Chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)
        page = browser.new_context(viewport={"width": 1400, "height": 1100}, locale="en-US").new_page()
        page.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        yield page


@contextlib.contextmanager
def signed_in(airflow):
    with browser_page() as page:
        page.goto(airflow.url)
        sign_in(page)
        expect(page.get_by_role("link", name="Dags", exact=True).first).to_be_visible()
        yield page


def sign_in(page, user="admin"):
    page.locator("[name=username]").fill(user)
    page.locator("[name=password]").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()


def screenshot(page, name, folder):
    """LANCE_TEST_SCREENSHOTS names another folder for the pictures."""
    page.screenshot(
        path=Path(os.environ.get("LANCE_TEST_SCREENSHOTS", folder), f"{name}.png"), full_page=True
    )


def look_at(page, name, folder):
    """Checks a page wide and narrow, light and dark."""
    for theme, paper in (("dark", "rgb(21, 25, 32)"), ("light", "rgb(255, 255, 255)")):
        page.emulate_media(color_scheme="light" if theme == "dark" else "dark")  # Airflow's own choice wins
        page.evaluate(f"localStorage.theme = '{theme}'")
        page.reload()
        expect(page.locator("body")).to_have_css("background-color", paper)
        for width in (375, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(FAULTS) == []
            screenshot(page, f"{name}-{theme}-{width}", folder)
    page.set_viewport_size({"width": 1400, "height": 1100})
