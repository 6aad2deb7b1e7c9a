"""Submitting by HTTP, the client and a plain Celery message; then cancel, retry and follow."""

import json
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx2
import pytest
from celery import Celery

from tests.support.cluster import eventually
from tests.support.model_server import refusal
from tierline import Client, ConfigError, Conflict, NotFound, TaskFailed, Unavailable


def test_a_key_gives_one_task_in_a_tenant(cluster):
    body = {"workflow": "echo", "input": {"a": 1, "b": 2}, "key": "once", "tenant": "acme"}
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: cluster.http.post("/v1/tasks", json=body), range(8)))
    assert sorted(reply.status_code for reply in replies) == [200] * 7 + [202]
    assert len({reply.json()["id"] for reply in replies}) == 1

    def status(**changes):
        return cluster.http.post("/v1/tasks", json=body | changes).status_code

    assert status(input={"b": 2, "a": 1}) == 200
    assert status(input={"a": 3}) == 409
    assert status(tenant="other") == 202


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"workflow": "anser", "input": {}}', "unknown workflow 'anser'; did you mean 'answer'?"),
        ('{"workflow": "answer", "input": {}}', "'text' is missing"),
        ('{"workflow": "answer", "input": {"text": 5}}', "text: should be a valid string, not 5"),
        ('{"workflow": "echo", "input": {}, "tenent": "a"}', "did you mean 'tenant'?"),
        ('{"workflow": "echo", "input": {}, "data_class": "pi"}', "did you mean 'pii'?"),
        ('{"workflow": "echo", "input": {}, "budget_usd": -1}', "budget_usd"),
        ('{"workflow": "echo", "input": {}, "key": "a\\u0000"}', "key"),
        ('{"workflow": "echo", "input": {"x": NaN}}', "not valid JSON"),
        ('{"workflow": "echo", "input": {"x": "\\ud800"}}', "input"),
        ('{"workflow": "echo"', "the body is not JSON"),
        ("[]", "not a JSON object"),
        ("", "the body is empty"),
    ],
)
def test_a_bad_request_is_refused_in_one_line(cluster, body, message):
    before = cluster.value("SELECT count(*) FROM finance.tasks")
    reply = cluster.http.post("/v1/tasks", content=body)
    assert reply.status_code == 422
    assert message in reply.json()["error"]
    assert "\n" not in reply.json()["error"]
    assert cluster.value("SELECT count(*) FROM finance.tasks") == before


def test_an_oversized_body_is_refused(cluster):
    body = {"workflow": "echo", "input": {"x": "a" * 17 * 2**20}}
    assert cluster.http.post("/v1/tasks", json=body).status_code == 413


def test_every_route_but_health_needs_the_key(cluster):
    paths = httpx2.get(f"{cluster.url}/openapi.json").json()["paths"]
    statuses = {
        (method, path): httpx2.request(
            method, cluster.url + path, headers={"Authorization": "Bearer wrong"}
        ).status_code
        for path, methods in paths.items()
        for method in methods
    }
    assert statuses.pop(("get", "/healthz")) == 200
    assert set(statuses.values()) == {401}


def test_the_client_raises_typed_errors(cluster):
    with pytest.raises(NotFound):
        cluster.client.task(uuid4()).get()
    with pytest.raises(NotFound):
        next(cluster.client.task("nonsense").events())
    with pytest.raises(TaskFailed, match="ValueError: broken"):
        cluster.client.submit("echo", {"raise": "broken"}).result(60)
    with Client(cluster.url, "wrong") as client, pytest.raises(ConfigError, match="key"):
        client.tasks()
    cluster.kill("api")
    with pytest.raises(Unavailable, match="tierline up"):
        cluster.client.tasks()
    cluster.start_api()
    cluster.wait_until_healthy()


def test_a_producer_with_only_the_broker_can_submit(cluster):
    with Celery(broker=cluster.broker_url, set_as_current=False) as producer:
        good = {"workflow": "echo", "input": {"n": 1}, "key": "by-broker"}
        for message in (
            good,
            good,
            {"workflow": "answer", "input": {"txt": "Hi"}, "key": "misspelt"},
            {"workflow": "echo", "input": {}},
        ):
            producer.send_task("tierline.submit", kwargs=message, queue="tierline.submit")
    eventually(lambda: len(cluster.client.refused_messages()) == 2)
    [task] = eventually(lambda: cluster.client.tasks(key="by-broker"))
    assert cluster.client.task(task["id"]).result(60) == {"n": 1}
    refused = {row["key"]: row for row in cluster.client.refused_messages()}
    assert json.loads(refused["misspelt"]["message"])["input"] == {"txt": "Hi"}
    assert "needs a `key`" in refused[None]["reason"]
    assert "'text' is missing" in cluster.cli("list", "--refused").stdout


def test_events_arrive_while_the_task_runs_and_can_be_resumed(cluster, server):
    handle = cluster.client.submit("latched", {"text": "live"})
    events = []
    for event in handle.events():
        events.append(event)
        if event["type"] == "attempt_started" and event["step"] == "latch":
            # The task cannot end before this, so the event did come live.
            cluster.write("live.open", "")
    assert [event["type"] for event in events[:3]] == ["submitted", "started", "attempt_started"]
    assert (events[-1]["type"], events[-1]["outcome"]) == ("completed", "resolved")
    rest = cluster.http.get(
        f"/v1/tasks/{handle.id}/events", headers={"Last-Event-ID": str(events[-2]["id"])}
    )
    assert rest.headers["content-type"].startswith("text/event-stream")
    assert rest.text.count("data:") == 1
    assert "attempt_finished" in cluster.cli("show", handle.id, "--follow").stdout


def test_cancelling_stops_further_steps_and_charges_the_one_in_flight(cluster, server):
    handle = cluster.client.submit("latched", {"text": "stop"})
    eventually((cluster.folder / "stop.runs").exists)
    with pytest.raises(TimeoutError):
        handle.wait(0.05)
    with pytest.raises(Conflict, match="cancel it first"):
        handle.retry()
    assert cluster.cli("cancel", handle.id).returncode == 0
    cluster.write("stop.open", "")
    cluster.assert_books_balance()
    task = handle.get()
    assert (task["state"], task["outcome"]) == ("cancelled", "unresolved")
    assert not server.asked("second stop")
    assert cluster.charges(handle.id)[-1]["step"] == "latch"

    handle.retry()
    assert handle.wait(60)["outcome"] == "resolved"
    assert len(server.asked("first stop")) == 1
    assert len((cluster.folder / "stop.runs").read_text().split()) == 1
    with pytest.raises(Conflict, match="already completed"):
        handle.cancel()


def test_a_retry_pays_only_for_the_step_that_failed(cluster, server):
    cluster.write("again.open", "")
    server.respond = lambda request: refusal(500) if "second" in str(request) else "One."
    task = cluster.run("latched", {"text": "again"}, tenant="retries")
    assert task["error"].startswith("TierUnavailable: step 'second': strong could not serve")

    server.respond = lambda request: "Two."
    assert cluster.cli("retry", task["id"]).returncode == 0
    output = cluster.client.task(task["id"]).result(60)
    assert output == ["One.", "find_order raised KeyError: 'missing'", "Two."]
    steps = [charge["step"] for charge in cluster.charges(task["id"])]
    assert steps == ["first", "find_order", "latch", "second"]


def test_a_retry_goes_back_past_a_clean_up_to_the_failure(cluster):
    handle = cluster.client.submit("tidy", {"text": "late.txt"})
    assert "FileNotFoundError" in handle.wait(60)["error"]
    cluster.write("late.txt", "here now")
    handle.retry()
    assert handle.result(60) == "here now"


def test_a_retry_keeps_what_followed_a_failure_that_was_handled(cluster, server):
    handle = cluster.client.submit("fall_back", {"file": "later.txt"})
    assert handle.wait(60)["state"] == "failed"
    cluster.write("later.txt", "!")
    handle.retry()
    assert handle.result(60) == "A fine answer.!"
    assert len(server.requests) == 1


def test_a_retry_finds_the_failure_behind_an_sdk_error(cluster, server):
    handle = cluster.client.submit("own_client", {}, budget_usd=0)
    assert "BudgetExceeded" in handle.wait(60)["error"]
    handle.retry(budget_usd=1)
    assert handle.result(60) == "A fine answer."


def test_an_extreme_amount_is_rounded(cluster):
    task = cluster.run("echo", {}, budget_usd="0E-20000")
    cluster.client.record_outcome(task["id"], value_usd=1 / 300, human_minutes="1e-20000")
    assert cluster.client.task(task["id"]).get()["value_usd"] == "0.003333333333"


def test_tasks_are_listed_newest_first_in_pages(cluster):
    ids = [cluster.client.submit("echo", {"n": n}, tenant="paged").id for n in range(5)]
    first = cluster.client.tasks(tenant="paged", limit=3)
    rest = cluster.client.tasks(tenant="paged", before=first[-1]["id"])
    assert [task["id"] for task in first + rest] == ids[::-1]
    listed = cluster.cli("list", "--tenant", "paged", "--limit", 2).stdout
    assert ids[-1] in listed
    assert ids[0] not in listed
