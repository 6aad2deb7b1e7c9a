"""Routes, pages and forms are found from the app, so a new one is walked with no edit here."""

import re
from dataclasses import dataclass
from uuid import uuid4

import pytest
from fastapi import FastAPI

from tests.support import manual
from tests.support.books import ask
from tierline.api.rights import OPEN_PATHS, require_declared_rights, right_of
from tierline.auth.keys import revoke_key
from tierline.auth.rights import RIGHTS, Right
from tierline.dashboard.page import Page
from tierline.dashboard.pages import SECTIONS
from tierline.project.policies import current_version
from tierline.tasks.submissions import submit_message

MANUAL = manual.read("operators/security", "Roles")
# It is in the other tenant's name, and in its steps, keys, features and messages.
MARK = "zebra"
# Said again here, so that a route which declares too weak a right is caught.
API_NEEDS = {
    "GET /metrics": Right.READ_METRICS,
    "POST /v1/traces": Right.SEND_TRACES,
    "POST /v1/outcomes": Right.RECORD_OUTCOMES,
    "GET": Right.READ_TASKS,
    "POST": Right.RUN_TASKS,
    "DELETE": Right.ERASE,
}
FIELDS = {"event": "resolved", "value": "Yes."}
THEIR_ROWS = ("tasks", "steps", "signals", "events", "outcome_records", "charges", "spans")
IDS = ("task_id", "question_id", "floor_id")


@dataclass(frozen=True)
class Door:
    method: str
    path: str
    needs: tuple[Right, ...]
    page: Page | None = None
    action: str | None = None

    def __str__(self):
        return f"{self.method} {self.path} {self.action or ''}"

    def knock(self, site, key, names, **query):
        path = re.sub(r"\{(\w+)(:path)?\}", lambda found: names[found[1]], self.path)
        if self.action:
            return site.post_form(key, path, action=self.action, **FIELDS)
        body = {} if self.method == "POST" else None
        if self.path == "/v1/outcomes":
            body = {"task_id": names["task_id"], "event": "resolved"}
        elif re.search("/signals/|/answer", self.path):
            body = {"value": "Yes."}
        return site.send(key, self.method, path, json=body, params=query)

    def admits(self, role, tenant):
        return all(manual_allows(right, role, tenant) for right in self.needs)


def manual_allows(right, role, tenant):
    def cells(first):
        [row] = re.findall(rf"^\| {re.escape(first)} \|(.*)\|$", MANUAL, re.M)
        return [cell.strip(" `") for cell in row.split("|")]

    row = dict(zip(cells("Right"), cells(right.value.capitalize()), strict=True))
    return row[role] == "yes" and (not tenant or row["With a tenant"] == "yes")


@pytest.fixture(scope="module")
def doors(site):
    found = []
    for route in site.app.routes:
        for method in () if route.path in OPEN_PATHS else route.methods:
            needs = API_NEEDS.get(f"{method} {route.path}") or API_NEEDS[method]
            assert right_of(route) == needs, route.path
            found.append(Door(method, route.path, (needs,)))
    for page in (page for pages in SECTIONS.values() for page in pages):
        found.append(Door("GET", page.path, (page.needs,), page))
        found += (
            Door("POST", page.path, (page.needs, action.needs), page, name)
            for name, action in page.actions.items()
        )
    assert len(found) > 30
    return found


@pytest.fixture(scope="module")
def nobodys(site):
    """A value for each parameter of a path. No task, question or floor has these ids."""
    ids = {name: str(uuid4()) for name in IDS}
    version = current_version(site.books.database)
    return ids | {"name": "scripted", "tenant": "empty", "version": version}


@pytest.fixture(scope="module")
def theirs(site, nobodys):
    books, tenant = site.books, f"{MARK}-co"
    books.run(ask(f"{MARK}-step"), tenant=tenant, feature=f"{MARK}-feature", key=f"{MARK}-done")
    books.run(ask("plain"), tenant="acme")
    site.park("acme")
    ids = site.park(tenant, f"{MARK}-draft", key=f"{MARK}-parked")
    submit_message(books.database, books.project, {"tenant": tenant, "key": f"{MARK}-refused"})
    return nobodys | ids | {"tenant": tenant, "floor_id": site.floor_id(tenant)}


def test_no_door_opens_without_a_key_in_use(site, doors, theirs):
    revoked = site.new_key("admin", name="gone")
    revoke_key(site.books.database, "gone")
    for door in doors:
        for key, cause in {None: "missing", "tl_wrong": "wrong", revoked: "revoked"}.items():
            response = door.knock(site, key, theirs)
            assert response.status_code == 401, door
            assert response.headers["WWW-Authenticate"] == "Bearer"
            assert door.page or (cause in response.text and "tierline key create" in response.text)


@pytest.mark.parametrize("tenant", [None, "empty"])
@pytest.mark.parametrize("role", RIGHTS)
def test_a_role_may_do_what_the_manual_says_and_no_more(site, doors, nobodys, role, tenant):
    key = site.new_key(role, tenant)
    for door in doors:
        response = door.knock(site, key, nobodys)
        if door.admits(role, tenant):
            assert response.status_code in (200, 303, 404, 409, 422), (str(door), response.text)
        else:
            assert response.status_code == 403, door
            assert re.search("; use (a key|one)", response.text), door


@pytest.mark.parametrize("role", RIGHTS)
def test_another_tenant_can_be_neither_seen_nor_changed(site, doors, nobodys, theirs, role):
    def stored():
        return [
            site.books.sql(f"SELECT t::text FROM tierline.{table} t ORDER BY 1")
            for table in (*THEIR_ROWS, "refused_messages", "examples", "label_draws")
        ]

    key, before = site.new_key(role, "acme"), stored()
    for door in (door for door in doors if door.admits(role, "acme")):
        response = door.knock(site, key, theirs)
        assert MARK not in response.text, door
        if re.search(r"_id\}|v1/outcomes", door.path):
            text = response.text
            for name in IDS:
                text = text.replace(theirs[name], nobodys[name])
            assert (response.status_code, text) == (404, door.knock(site, key, nobodys).text), door
        elif "{tenant" in door.path:
            assert response.status_code == 403, door
        elif door.method == "GET":
            filtered = door.knock(site, key, theirs, tenant=theirs["tenant"])
            assert MARK not in filtered.text.replace(theirs["tenant"], ""), door
            assert theirs["task_id"] not in filtered.text, door
    assert stored() == before


def test_another_tenants_tasks_move_no_figure_on_a_tenants_pages(site, doors, theirs):
    def pages():
        plain = (door for door in doors if door.page and not re.search("{|POST", str(door)))
        return {d.path: d.knock(site, key, {}).text for d in plain if d.admits("admin", "acme")}

    key = site.new_key("admin", "acme")
    before = pages()
    site.books.run(ask("plain", rejected_by=["cheap"]), tenant=theirs["tenant"], value_usd="7")
    assert len(before) > 10 and pages() == before


def test_a_tenants_own_ids_do_open_those_doors(site, doors, theirs):
    key = site.new_key("admin", theirs["tenant"])
    for path in ("/v1/tasks", "/v1/questions", "/v1/refused-messages", "/tasks", "/inbox"):
        assert MARK in site.send(key, "GET", path).text, path
    key = site.new_key("admin", "own")
    for door in doors:
        if re.search(r"_id\}|v1/outcomes|{tenant", door.path):
            names = theirs | site.park("own") | {"tenant": "own"}
            if "floor_id" in door.path:
                names["floor_id"] = site.floor_id("own")
            if door.path.endswith("/events"):
                site.send(key, "POST", f"/v1/tasks/{names['task_id']}/cancel")
            assert door.knock(site, key, names).status_code in (200, 202, 303, 409, 422), door


def test_a_route_that_declares_no_right_stops_the_start():
    app = FastAPI(docs_url=None, redoc_url=None)
    app.get("/v1/forgotten")(lambda: None)
    with pytest.raises(TypeError, match="/v1/forgotten declares no right"):
        require_declared_rights(app)
