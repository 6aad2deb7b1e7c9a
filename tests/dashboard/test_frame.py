"""What holds on every page: signing in, forms, and how it is laid out. The database has no task."""

import re
from contextlib import closing

import httpx2
import pytest

from tests.support.browser import new_key, new_link
from tests.support.cluster import KEY, Cluster
from tests.support.model_server import ModelServer
from tierline.auth.keys import create_key, revoke_key
from tierline.dashboard.pages import SECTIONS
from tierline.db.database import Database

FLOWS = """
from tierline import Run, workflow

@workflow
def greet(run: Run, job: dict) -> str:
    return run.ask("greet", "Hello")
"""
MENU = [page for pages in SECTIONS.values() for page in pages if not page.under]
# WCAG's ratio between two of the style sheet's colours.
CONTRAST = """([text, ground]) => {
    const luminance = (name) => {
        document.body.style.color = `var(--${name})`;
        const parts = getComputedStyle(document.body).color.match(/\\d+/g).map((n) => n / 255);
        const [r, g, b] = parts.map((c) => c < 0.0405 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const [one, other] = [luminance(text), luminance(ground)];
    return Math.max(one / other, other / one);
}"""


@pytest.fixture(scope="module")
def cluster(shared_servers, tmp_path_factory):
    with ModelServer() as server:
        config = {"workflows": ["flows"], "tiers": {"frontier": server.tier()}}
        folder = tmp_path_factory.mktemp("project")
        rules, files = [{"route": ["frontier"]}], {"flows.py": FLOWS}
        with Cluster(shared_servers, folder, config, rules, files) as cluster:
            yield cluster


@pytest.fixture
def http(cluster):
    """With cookies and no key, as a browser."""
    with httpx2.Client(base_url=cluster.url) as http:
        yield http


def token_in(page):
    return re.search('name="token" value="(\\w+)"', page.text)[1]


def test_signing_in_by_keyboard_leads_to_the_page_that_was_asked_for(cluster, open_tab):
    tab = open_tab()
    assert tab.go("/cost?per=week") == 401
    for key in ("wrong", new_key(cluster, "finance", "acme")):
        tab.page.wait_for_selector("input:focus")
        tab.page.keyboard.type(key)
        with tab.page.expect_navigation():
            tab.page.keyboard.press("Enter")
        assert ("wrong or revoked" in tab.text()) == (key == "wrong")
    assert tab.page.url == f"{cluster.url}/cost?per=week"
    assert "Finance · acme" in tab.page.locator(".who").inner_text()
    assert tab.page.locator("nav p").all_text_contents() == ["Finance"]
    assert tab.page.evaluate("document.cookie") == ""

    for key in ("Tab", "Enter", "Tab"):
        tab.page.keyboard.press(key)
    assert tab.page.evaluate("document.activeElement.name") == "since"
    tab.page.get_by_role("button", name="Sign out").press("Enter")
    tab.page.wait_for_selector("input[name=key]")


def test_the_printed_link_works_once(cluster, http):
    link = cluster.cli("dashboard").stdout.strip()
    assert KEY not in link
    assert "Admin" in http.get(link, follow_redirects=True).text
    again = httpx2.get(link)
    assert again.status_code == 401 and "was used or has expired" in again.text


def test_a_session_ends_with_its_time_its_key_or_signing_out(cluster, http):
    def status_after(ending):
        assert http.get(new_link(cluster, key)).status_code == 303
        cookies = dict(http.cookies)
        ending(token_in(http.get("/cost")))
        return httpx2.get(f"{cluster.url}/cost", cookies=cookies).status_code

    with closing(Database(cluster.database_url)) as database:
        key = create_key(database, "leaver", "finance")
        expire = "UPDATE tierline.sign_ins SET expires_at = now()"
        assert status_after(lambda token: None) == 200
        assert status_after(lambda token: database.rows(expire)) == 401
        assert status_after(lambda token: http.post("/sign-out", data={"token": token})) == 401
        assert status_after(lambda token: revoke_key(database, "leaver")) == 401


def test_a_session_is_no_key_to_the_api(http):
    http.post("/sign-in", data={"key": KEY})
    assert http.get("/cost").status_code == 200
    assert http.get("/v1/tasks").status_code == 401


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://shop.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}],
)
def test_another_sites_form_is_refused_even_with_the_token(http, headers):
    assert http.post("/sign-in", data={"key": KEY}, headers=headers).status_code == 403
    http.post("/sign-in", data={"key": KEY})
    form = {"token": token_in(http.get("/cost"))}
    assert http.post("/sign-out", data=form, headers=headers).status_code == 403
    assert http.get("/cost").status_code == 200


def test_a_form_needs_its_own_sessions_token(http):
    http.post("/sign-in", data={"key": KEY})
    earlier = token_in(http.get("/cost"))
    http.post("/sign-in", data={"key": KEY})
    for path in ("/sign-out", "/cost"):
        for form in ({}, {"token": earlier}, {"token": "é"}):
            assert http.post(path, data=form).status_code == 403


@pytest.mark.parametrize("onward", ["//shop.example", "/\\shop.example", "/\t/shop.example", "x:y"])
def test_signing_in_never_leads_to_another_site(http, onward):
    assert http.post("/sign-in", data={"key": KEY, "next": onward}).headers["location"] == "/"


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/", 200, "Cost"),
        ("/nowhere", 404, "no such page"),
        ("/static/..%2Fapp.py", 404, "such"),
        ("/cost?since=yesterday", 422, "YYYY-MM-DD"),
        ("/cost?since=2026-02-01&until=2026-01-01", 422, "swap"),
        ("/cost?per=<i>", 422, "&lt;i&gt;"),
        ("/cost?tenant=%00%ff", 200, "clearing the filters"),
        ("/cost?path=x&self=y", 200, "Cost"),
        ("/cost?download=none", 404, "no table"),
    ],
)
def test_an_odd_url_gets_a_page_that_says_what_is_wrong(cluster, path, status, said):
    page = cluster.http.get(path)
    assert page.status_code == status and said in page.text


def test_each_empty_page_says_what_to_do_and_fits_a_phone(open_tab):
    tab = open_tab("admin", viewport={"width": 360, "height": 700})
    for page in MENU:
        assert tab.go(page.path) == 200
        # A policy is in force from the start.
        assert page.path == "/policies" or tab.page.locator(".empty p, .nothing").count(), page.path
        assert not tab.overflows(), page.path
        unnamed = "main :is(input:not([type=hidden]), select, textarea):not(label *, [aria-label])"
        assert tab.page.locator(unnamed).count() == 0, page.path
    assert not tab.page.get_by_role("navigation").is_visible()
    tab.page.get_by_role("button", name="Menu").press("Enter")
    assert tab.page.get_by_role("navigation").get_by_role("link").count() == len(MENU)


def test_text_is_legible_in_light_and_dark(open_tab):
    tab, grounds = open_tab(), set()
    tab.go("/")
    pairs = [(text, ground) for text in ("text", "muted", "accent") for ground in ("page", "card")]
    pairs += [(tone, f"{tone}-soft") for tone in ("good", "warning", "bad", "accent")]
    for scheme in ("light", "dark"):
        tab.page.emulate_media(color_scheme=scheme)
        grounds.add(tab.page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert [pair for pair in pairs if tab.page.evaluate(CONTRAST, pair) < 4.5] == []
    assert len(grounds) == 2
