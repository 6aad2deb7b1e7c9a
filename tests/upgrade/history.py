"""A short real run that writes to as many tables as it can, and ends in a crash."""

import os
import socket
import threading
from contextlib import chdir
from datetime import UTC, datetime
from itertools import product
from unittest.mock import patch
from zoneinfo import ZoneInfo

from click.testing import CliRunner

from tests.ingest.spans import Trace, as_request
from tests.support.cluster import eventually
from tests.support.model_server import ModelServer, last_text
from tests.upgrade.desk_project import RULES, desk_cluster, respond
from tierline.cli.main import cli
from tierline.db.broker import SUBMIT, Broker

_THINGS = ("lamp", "desk", "kettle", "coat", "phone", "chair", "book")
_COMPLAINTS = {
    "billing": ("I was charged twice for the {}", "Why was I charged more for my {}?"),
    "delivery": ("The {} has not arrived", "The courier lost my {}"),
}


def live_through(servers, folder):
    """The URL of the database that it leaves."""
    with ModelServer(respond) as models, socket.socket() as deaf:
        # Nothing listens there, so deliveries and spans stay in their outboxes.
        deaf.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        cluster = desk_cluster(
            servers,
            folder,
            models,
            webhooks={"desk": {"url": nowhere, "secret_env": "WEBHOOK_SECRET"}},
            traces={"prompts": True, "export": {"apm": {"url": nowhere}}},
            evals={"greetings": {"workflow": "hurry", "file": "cases.csv"}},
        )
        cluster.write("cases.csv", "id,text,expected\none,Hello,It is on its way.\n")
        with cluster, chdir(folder), patch.dict(os.environ, cluster.env):
            _learn(cluster)
            _serve(cluster)
            _close_the_month(cluster)
            _operate(cluster)
            _crash(cluster, models)
    return cluster.database_url


def _command(*arguments):
    done = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output


def _learn(cluster):
    labelled = [
        (cluster.client.submit("sort", {"text": wording.format(thing)}, tenant="acme"), topic)
        for thing, topic in product(_THINGS, _COMPLAINTS)
        for wording in _COMPLAINTS[topic]
    ]
    for task, topic in labelled:
        task.result(90)
        label = {"step": "classify", "label": topic, "source": "census"}
        cluster.client.record_outcome(task.id, event="resolved", **label)
    # Just enough more for one version, since each takes a fifth of the room that a dump has.
    for thing in _THINGS[:4]:
        cluster.run("sort", {"text": f"Where is the {thing}?"}, tenant="acme")
    eventually(lambda: cluster.sql("SELECT FROM tierline.learned_versions"))


def _serve(cluster):
    client = cluster.client
    late = cluster.run("reply", {"text": "It is late"}, tenant="acme", key="T-1", feature="chat")
    client.record_outcome(late["id"], event="corrected", human_minutes=6, step="draft")
    first = cluster.run("reply", {"text": "Where is it?"}, tenant="globex", key="T-2")
    client.record_outcome(first["id"], event="reopened")
    cluster.run("reply", {"text": "Still waiting"}, tenant="globex", redo_of="T-2")
    edited = client.submit("reply", {"text": "Any news?", "is_reviewed": True})
    [question] = eventually(lambda: client.questions(task_id=edited.id))
    client.answer(question["id"], "It will come on Monday.", human_minutes=2)
    edited.result(90)
    client.task(cluster.run("reply", {"text": "Forget me"}, key="erased")["id"]).erase()
    cluster.run("hurry", {"text": "Hello"})
    cluster.run("hurry", {"text": "Hello", "fails": True})
    trace = Trace()
    trace.chat(trace.agent(), model="strong")
    cluster.http.post("/v1/traces", json=as_request(trace.spans)).raise_for_status()
    Broker(cluster.broker_url).send(SUBMIT, SUBMIT, workflow="unknown")
    _command("eval", "greetings")


def _close_the_month(cluster):
    today = datetime.now(ZoneInfo(cluster.config["timezone"]))
    cluster.write("rates.csv", f"month,currency,per_usd\n{today:%Y-%m},EUR,0.92\n")
    _command("rates", "import", "rates.csv")
    cluster.write("bill.csv", f"day,model,cost\n{datetime.now(UTC):%F},strong,0.25\n")
    _command("reconcile", "bill.csv", "--provider", "127.0.0.1", "--post")
    _command("hardware", "scale", "gpu", "0")
    _command("hardware", "post")
    _command("close", f"{today:%Y-%m}", "--early")
    cluster.client.record_outcome(key="T-1", event="reopened", human_minutes=3)


def _operate(cluster):
    _command("key", "create", "desk", "--role", "submit", "--tenant", "acme")
    _command("key", "create", "former", "--role", "finance")
    _command("key", "revoke", "former")
    _command("dashboard")
    cluster.write("next.yaml", {"name": "next", "rules": [*RULES[:-1], {"route": ["strong"]}]})
    _command("policy", "canary", "start", "next.yaml", "--share", "50%")
    for number in range(4):
        cluster.run("reply", {"text": "Has it left?"}, key=f"canary-{number}")
    _command("policy", "canary", "stop")


def _crash(cluster, models):
    client = cluster.client
    waiting = client.submit("reply", {"text": "Is it lost?", "is_reviewed": True}, key="waiting")
    eventually(lambda: client.questions(task_id=waiting.id))
    models.respond = lambda request: (
        threading.Event().wait() if "cut short" in last_text(request) else respond(request)
    )
    client.submit("reply", {"text": "This call is cut short"}, key="running")
    eventually(lambda: models.asked("cut short"))
    cluster.kill("runner")
    client.submit("reply", {"text": "When will it come?"}, key="queued")
