import hashlib
import json
import os
import pwd
import re
import socket
from unittest.mock import patch

import psycopg
import pytest
import yaml
from starlette.testclient import TestClient

from tests.auth.site import ADMIN_KEY
from tests.ingest.spans import Trace, as_request, calls_of, task_of
from tests.support import manual
from tests.support.books import ask
from tests.support.cluster import eventually, free_port
from tierline import Client, ConfigError, Forbidden, InvalidRequest, NotFound
from tierline.auth.keys import start_session
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.project import policies
from tierline.server.app import create_app

ME = f"{pwd.getpwuid(os.getuid()).pw_name}@{socket.gethostname()}"


def changes(site, *flags):
    return json.loads(site.books.cli("changes", "--json", *flags).stdout)


def test_the_manuals_commands_make_list_and_revoke_a_key(site):
    lines = manual.commands(manual.blocks("operators/security", "sh")[0])
    made, listed, revoked, log = (site.books.cli(*line) for line in lines)
    key = made.stdout.strip()
    assert re.search(r"desk +submit +acme", listed.stdout)
    assert revoked.exit_code == 0
    assert re.search(f"{ME} .* key revoke +desk: submit, for tenant acme", log.stdout)
    [row] = site.books.sql("SELECT digest, k::text FROM tierline.keys k WHERE name = 'desk'")
    assert row["digest"] == hashlib.sha256(key.encode()).digest()
    assert key not in row["k"] + listed.stdout + str(changes(site))


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["create", "twice", "--role", "admin"], "already named"),
        (["create", "a", "--role", "admin", "--tenant", ""], "cannot be a tenant"),
        (["create", "ada@host", "--role", "admin"], "cannot name a key"),
        (["create", "canary", "--role", "admin"], "choose another name"),
        (["revoke", "nobody"], "tierline key list"),
        (["revoke", "TIERLINE_ADMIN_KEY"], "restart the API"),
    ],
)
def test_mistakes_say_their_fix(site, arguments, problem):
    site.books.cli("key", "create", "twice", "--role", "submit")
    done = site.books.cli("key", *arguments)
    assert (done.exit_code, done.stdout) == (1, "")
    assert problem in done.stderr


def test_a_client_with_a_tenants_key_is_confined_to_it(site, monkeypatch):
    theirs = site.park("other", key="theirs")
    site.books.run(ask("a"), key="both")
    site.park("mine")
    monkeypatch.setenv("TIERLINE_ADMIN_KEY", ADMIN_KEY)
    monkeypatch.setenv("TIERLINE_KEY", site.new_key("submit", "mine"))
    with Client(site.url) as client:
        task = client.submit("scripted", {}, key="both")
        assert (task.is_new, task.get()["tenant"]) == (True, "mine")
        client.record_outcome(key="both", event="unresolved")
        assert site.books.value("SELECT task_id::text FROM tierline.outcome_records") == task.id
        with pytest.raises(Forbidden, match="for the tenant 'mine' alone"):
            client.submit("scripted", {}, tenant="other")
        with pytest.raises(Forbidden, match="use a key whose role is admin"):
            task.erase()
        with pytest.raises(NotFound):
            client.record_outcome(key="theirs", event="resolved")
        for first in ("theirs", theirs["task_id"]):
            with pytest.raises(InvalidRequest, match="has no task"):
                client.submit("scripted", {}, redo_of=first)
            with pytest.raises(InvalidRequest, match="has no task"):
                client.record_outcome(task.id, redo_of=first)
        assert client.questions(after=theirs["question_id"]) == []
        assert client.questions(task_id=theirs["task_id"]) == []
        assert client.tasks(before=site.park("other")["task_id"]) == []


def test_a_retry_passes_the_workflows_budget_only_for_an_engineer(site):
    for role, usd, status in [("submit", 2, 403), ("submit", 1, 202), ("engineer", 2, 202)]:
        path = f"/v1/tasks/{site.books.run(workflow='capped')}/retry"
        response = site.send(site.new_key(role), "POST", path, json={"budget_usd": usd})
        assert response.status_code == status
        task_id = site.books.run(workflow="capped")
        form = site.post_form(
            site.new_key(role), f"/tasks/{task_id}", action="retry", budget_usd=usd
        )
        assert form.status_code == {202: 303}.get(status, status)
        [task] = site.books.sql("SELECT * FROM tierline.tasks WHERE id = %s", task_id)
        wanted = ("failed", 1) if status == 403 else ("queued", usd)
        assert (task["state"], task["budget_usd"]) == wanted


def test_a_row_of_another_tenant_is_refused_alone(site, monkeypatch):
    path = site.books.folder / "rows.jsonl"
    owners = ("rows", "other", "rows")
    path.write_text("\n".join(json.dumps({"n": n, "owner": o}) for n, o in enumerate(owners)))
    monkeypatch.setenv("TIERLINE_URL", site.url)

    def submit(role, *flags):
        monkeypatch.setenv("TIERLINE_KEY", site.new_key(role, "rows"))
        done = site.books.cli("submit", "scripted", "--file", path, *flags)
        assert done.exit_code == 1
        return done.output

    said = submit("submit", "--tenant-column", "owner")
    assert "2 submitted, 0 already there, 1 refused" in said
    assert "rows.jsonl:2: this key is for the tenant 'rows' alone" in said
    # A flag's mistake is every row's, and is said once.
    assert submit("submit", "--tenant", "other").count("alone") == 1


def test_revoking_ends_streams_and_sessions(site):
    key = site.new_key("submit", name="leaked")
    token = start_session(site.books.database, hashlib.sha256(key.encode()).digest())
    browser = TestClient(site.app)
    [name] = browser.post("/sign-in", data={"key": key}, follow_redirects=False).cookies
    other = TestClient(site.app, cookies={name: token})
    assert [tab.get("/tasks").status_code for tab in (browser, other)] == [200, 200]
    with Client(site.url, key) as client:
        events = client.task(site.park("acme")["task_id"]).events()
        assert next(events)["type"] == "submitted"
        site.books.cli("key", "revoke", "leaked")
        with pytest.raises(ConfigError, match="revoked"):
            list(events)
    assert [tab.get("/tasks").status_code for tab in (browser, other)] == [401, 401]


def test_a_key_has_only_so_many_streams_open(site, monkeypatch):
    monkeypatch.setattr("tierline.api.events.MAX_STREAMS_PER_KEY", 1)
    path = f"/v1/tasks/{site.park('acme')['task_id']}/events"
    key = site.new_key("submit")

    def stream(key):
        return site.http.stream("GET", path, headers={"Authorization": f"Bearer {key}"})

    def status(key):
        with stream(key) as response:
            return response.status_code

    with stream(key) as first:
        lines = first.iter_lines()
        assert next(lines).startswith("id: ")
        assert (status(key), status(site.new_key("submit"))) == (429, 200)
    eventually(lambda: status(key) == 200)


def test_health_names_no_address_and_the_log_does(site, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        database, broker = Database(f"postgresql://{address}/none"), Broker(f"redis://{address}/0")
        app = create_app(site.books.project, database, broker, ADMIN_KEY)
        health = TestClient(app).get("/healthz")
    assert health.status_code == 503
    causes = [problem.partition(";")[0] for problem in health.json()["problems"]]
    assert causes == ["cannot reach Postgres", "cannot reach Redis"]
    assert address not in health.text and f"Redis at {address}" in caplog.text


def test_a_known_scraper_still_hears_that_postgres_is_away(site):
    key = site.new_key("finance")
    assert 'source="postgres"} 1' in site.send(key, "GET", "/metrics").text
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", port := free_port()))
        away = Database(f"postgresql://nobody@127.0.0.1:{port}/none")
        with patch.object(site.books.database, "engine", away.engine):
            assert 'source="postgres"} 0' in site.send(key, "GET", "/metrics").text
            for who, path in ((key, "/v1/tasks"), ("x", "/metrics"), ("x", "/cost")):
                refused = site.send(who, "GET", path)
                assert refused.status_code == 503
                assert str(port) not in refused.text


def test_each_change_is_logged_with_who_made_it(site):
    books, key = site.books, site.new_key("engineer", name="ada")
    first = policies.current_version(books.database)
    for name in ("second", "third"):
        policy = {"name": name, "rules": [{"route": ["frontier"]}]}
        (books.folder / f"{name}.yaml").write_text(yaml.safe_dump(policy))
    books.cli("policy", "apply", "second.yaml", "--note", "Quicker")
    seen = policies.state_mark(books.database)
    assert site.post_form(key, "/policies", action="roll_back", to=first, seen=seen).is_redirect
    for command in ("start third.yaml", "share 20%", "stop", "start third.yaml"):
        assert books.cli("policy", "canary", *command.split()).exit_code == 0
    canary_id = policies.running_canary(books.database)
    books.database.call("end_canary", canary_id=canary_id, state="rolled_back", because="worse")
    books.configure(budgets=[{"tenant": "acme", "per": "day", "usd": 5}])
    books.configure()
    books.sql("UPDATE tierline.keys SET role = 'admin' WHERE name = 'ada'")

    log = changes(site, "--limit", "10")[::-1]
    assert [(row["subject"], row["action"], row["actor"]) for row in log] == [
        ("key", "create", ME),
        ("policy", "apply", ME),
        ("policy", "rollback", "ada"),
        *(("canary", action, ME) for action in ("start", "share", "stopped", "start")),
        ("canary", "rolled_back", "canary"),
        ("budgets", "apply", ME),
        ("key", "edit", None),
    ]
    assert log[1]["summary"].endswith(f"in place of {first}: Quicker")
    assert re.match("added .*acme", log[8]["summary"])
    assert {row["database_role"] for row in log} == {books.value("SELECT session_user")}
    assert changes(site, "--of", "policy")[-1]["action"] == "start"
    for statement in ("UPDATE {} SET actor = 'x'", "DELETE FROM {}", "TRUNCATE {}"):
        with pytest.raises(psycopg.Error, match="append-only"):
            books.sql(statement.format("tierline.change_log"))


def rejected(site, key, *spans):
    response = site.send(key, "POST", "/v1/traces", json=as_request(spans))
    assert response.status_code == 200, response.text
    return int(response.json().get("partialSuccess", {}).get("rejectedSpans", 0))


def test_spans_are_booked_to_their_keys_tenant_alone(site):
    key, books = site.new_key("submit", "acme"), site.books
    plain, by_resource, by_span = Trace(), Trace(**{"tierline.tenant": "other"}), Trace()
    spans = plain.chat(), by_resource.chat(), by_span.chat(said={"tierline.tenant": "other"})
    assert rejected(site, key, *spans) == 2
    assert rejected(site, key, plain.chat(), spans[0]) == 0
    assert (task_of(books, plain.id)["tenant"], len(calls_of(books, plain.id))) == ("acme", 2)
    query = "SELECT FROM tierline.spans WHERE trace_id IN (%s, %s)"
    assert not books.sql(query, by_resource.id, by_span.id)
    # Nor does a key with no tenant carry them to another.
    assert rejected(site, ADMIN_KEY, plain.agent(said={"tierline.tenant": "other"})) == 1
    assert rejected(site, ADMIN_KEY, plain.chat()) == 0
    assert task_of(books, plain.id)["tenant"] == "acme"


@pytest.mark.parametrize("has_own_key", [True, False])
def test_another_tenants_trace_takes_no_spans_and_cannot_be_taken(site, has_own_key):
    key, books = site.new_key("submit", "acme"), site.books
    theirs = Trace() if has_own_key else Trace(**{"tierline.tenant": "other"})
    first = theirs.chat(parent="ab" * 8, said={"tierline.task.key": theirs.id})
    assert not rejected(site, site.new_key("submit", "other" if has_own_key else None), first)
    mine = Trace(theirs.id)
    root = mine.agent(said={"tierline.tenant": "acme"}, spanId="ab" * 8)
    assert [rejected(site, key, span) for span in (mine.chat(first), root, first)] == [1, 1, 1]
    assert not rejected(site, key, Trace().chat(said={"tierline.task.key": theirs.id}))
    query = """
        SELECT t.tenant, count(*) FROM tierline.spans s JOIN tierline.tasks t ON t.id = task_id
        WHERE key = %s GROUP BY 1 ORDER BY 1
    """
    assert [[*row.values()] for row in books.sql(query, theirs.id)] == [["acme", 1], ["other", 1]]


def test_spans_join_a_task_that_ran_here_only_with_its_tenants_key(site):
    task_id = site.books.run(ask("a"), tenant="other")
    [task] = site.books.sql("SELECT trace_id, span_id FROM tierline.tasks WHERE id = %s", task_id)
    span = Trace(task["trace_id"]).tool(task["span_id"])
    query = "SELECT count(*) FROM tierline.spans WHERE task_id = %s AND NOT is_own"
    for tenant, joined in [("acme", 0), ("other", 1)]:
        assert rejected(site, site.new_key("submit", tenant), span) == 1 - joined
        assert site.books.value(query, task_id) == joined


def test_an_empty_key_or_address_is_not_taken_for_the_default(site, monkeypatch):
    monkeypatch.setenv("TIERLINE_ADMIN_KEY", ADMIN_KEY)
    monkeypatch.setenv("TIERLINE_URL", site.url)
    for url, key in ((site.url, ""), ("", ADMIN_KEY)):
        with pytest.raises(ConfigError, match="is empty"):
            Client(url, key)


@pytest.mark.parametrize(
    ("headers", "is_secure"),
    [
        ({"Origin": "https://testserver"}, True),
        ({"X-Forwarded-Proto": "https, http"}, True),
        ({"Forwarded": "for=192.0.2.1;proto=https"}, True),
        ({"Origin": "http://testserver"}, False),
    ],
)
def test_a_session_that_began_over_tls_is_never_sent_without(site, headers, is_secure):
    signed_in = TestClient(site.app).post(
        "/sign-in", data={"key": ADMIN_KEY}, headers=headers, follow_redirects=False
    )
    assert ("Secure" in signed_in.headers["set-cookie"]) == is_secure
