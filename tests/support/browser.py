"""Headless Chromium, and a tab that reads the dashboard as a person would."""

import csv
import os
import shutil
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path
from uuid import uuid4

import pytest
from playwright.sync_api import sync_playwright

from tierline.auth.keys import create_key, sign_in_link
from tierline.db.database import Database

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
_NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        pytest.fail("Chromium is not on the PATH; run scripts/test, or name it in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


def new_key(cluster, role, tenant=None):
    with closing(Database(cluster.database_url)) as database:
        return create_key(database, f"{role}-{uuid4().hex[:6]}", role, tenant)


def new_link(cluster, key):
    with closing(Database(cluster.database_url)) as database:
        return sign_in_link(database, cluster.url, key)


def is_shown_as(text, exact):
    """Whether `$1.23`, `1,024` or `12.5%` is the exact value, to the digits that it has."""
    if exact is None:
        return text == "\u2013"
    number = Decimal(text.replace("$", "").replace(",", "").removesuffix("%"))
    scaled = Decimal(str(exact)) * (100 if text.endswith("%") else 1)
    is_near = abs(number - scaled) <= Decimal(10) ** number.as_tuple().exponent / 2
    return is_near and (text.endswith("%") or abs(number - scaled) <= abs(scaled) / 20)


class Tab:
    """`page` is Playwright's. `problems` gathers script errors and requests to other hosts."""

    def __init__(self, browser, url, **options):
        options = {"viewport": {"width": 1360, "height": 900}} | options
        self.context = browser.new_context(base_url=url, **options)
        self.page = self.context.new_page()
        self.problems = []
        self.page.on("pageerror", self.problems.append)
        self.page.on("dialog", self.problems.append)
        self.page.on("console", lambda said: "Content Security" in said.text and self._note(said))
        self.page.on("request", lambda sent: sent.url.startswith(url) or self._note(sent))

    def _note(self, problem):
        self.problems.append(str(problem))

    def go(self, path):
        response = self.page.goto(path)
        self.wait_for_charts()
        return response.status

    def follow(self, link):
        self.page.get_by_role("link", name=link, exact=True).first.click()
        self.wait_for_charts()

    def wait_for_charts(self):
        self.page.wait_for_load_state()
        self.page.locator(".chart:not(:has(svg))").first.wait_for(state="detached")

    def figure(self, key):
        return self.page.locator(f'[data-figure="{key}"]').inner_text()

    def rows(self, table_id):
        """Each row's text by column."""
        return self.page.locator(f"#{table_id} tbody tr").evaluate_all(
            "rows => rows.map(row => Object.fromEntries("
            "[...row.cells].map(cell => [cell.dataset.column, cell.textContent.trim()])))"
        )

    def drawn(self, table_id):
        """What Plotly drew: by series, its x and y values."""
        return self.page.locator(f"#{table_id} .chart").evaluate(
            "chart => Object.fromEntries(chart.data.map(({name, x, y}) => [name, {x, y}]))"
        )

    def download(self, table_id):
        with self.page.expect_download() as started:
            self.page.locator(f"#{table_id} a.download").click()
        with Path(started.value.path()).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def text(self):
        return self.page.locator("main").inner_text()

    def overflows(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")
