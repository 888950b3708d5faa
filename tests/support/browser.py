"""Chromium on Airflow's UI."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.support.services import PASSWORD

QUIET_BROWSER = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]


@contextlib.contextmanager
def signed_in(airflow):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "These tests need Chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)
        page = browser.new_context(viewport={"width": 1400, "height": 1100}, locale="en-US").new_page()
        page.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        page.goto(airflow.url)
        sign_in(page)
        expect(page.get_by_role("link", name="Dags", exact=True).first).to_be_visible()
        yield page


def sign_in(page):
    page.locator("[name=username]").fill("admin")
    page.locator("[name=password]").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()
