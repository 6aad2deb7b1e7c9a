"""The commands beside a running API and runner."""

import json
import shlex

import pytest

from tests.support import manual
from tests.support.cluster import Cluster, eventually
from tests.support.model_server import Answer, ModelServer
from tierline_policies.routing.conditions import When

PAGE = "engineers/policies"
FLOWS = """\
from tierline import workflow

@workflow
def answer(run, ticket: dict):
    if ticket.get("waits"):
        run.wait("go")
    return run.ask("reply", "Hello", check=lambda text: "rude" not in text, max_output_tokens=50)
"""


@pytest.fixture(scope="module")
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(shared_servers, server, tmp_path_factory):
    tiers = {name: server.tier(model=name) for name in ("local", "frontier")}
    config = {"workflows": ["flows"], "tiers": tiers}
    rules = [{"when": {"tools": True}, "route": "frontier"}, {"route": ["local", "frontier"]}]
    folder = tmp_path_factory.mktemp("project")
    with Cluster(shared_servers, folder, config, rules, {"flows.py": FLOWS}) as cluster:
        yield cluster


@pytest.fixture
def run(desk, cluster, server, monkeypatch):
    server.reset()
    monkeypatch.chdir(cluster.folder)
    monkeypatch.setenv("TIERLINE_DATABASE_URL", cluster.database_url)
    return desk.run


def test_a_past_step_is_explained(cluster, server, run):
    server.respond = lambda request: "rude" if request["model"] == "local" else "Fine."
    task = ["policy", "explain", "--task", cluster.run("answer", {})["id"]]
    [case] = json.loads(run(*task, "--json"))
    assert (case["step"], case["rule"]) == ("reply", 2)
    assert case["earlier_rules"] == [{"rule": 1, "reason": "tools is False, not True"}]
    first, second = case["attempts"]
    assert (first["tier"], first["state"], second["tier"]) == ("local", "rejected", "frontier")
    assert "rejected" in second["reason"]
    other = run(*task, "--policy", "all-frontier")
    assert "local: passed over: it is not on rule 1's route" in other
    cluster.write(
        "poor.yaml", "{name: p, rules: [{when: {budget_left_usd: {max: 1}}, route: local}]}"
    )
    assert "may not have been measured" in run(*task, "--policy", "poor.yaml")
    assert "did you mean 'reply'?" in run(*task, "--step", "repl", status=1)


def test_the_manuals_commands_run(cluster, run):
    script = "".join(manual.blocks(PAGE, "sh"))
    printed = ""
    for line in script.replace("$TASK_ID", cluster.run("answer", {})["id"]).splitlines():
        command, _, file = line.removeprefix("tierline ").partition(" > ")
        printed += (output := run(*shlex.split(command, comments=True)))
        if file:
            cluster.write(file, output)
    assert "New tasks get default@" in printed


def test_the_manuals_policies_pass_the_check_and_every_condition_is_there(desk):
    for example in manual.blocks(PAGE, "yaml"):
        desk.write("policy.yaml", example)
        desk.run("policy", "check")
    conditions = manual.read("reference/configuration", "When")
    assert [name for name in When.model_fields if f"`{name}`" not in conditions] == []


def test_the_report_warns_of_a_bill_above_its_hold(cluster, server, run):
    assert "above their hold" not in run("report")
    server.respond = lambda request: Answer("Fine.", input_tokens=900_000)
    cluster.run("answer", {}, tenant="dear")
    assert "Charges above their hold: 1." in run("report")
    assert "above their hold" not in run("report", "--tenant", "default")


def test_a_task_keeps_its_version_and_a_new_model_is_a_new_fingerprint(cluster, server, run):
    def tiers_of(task_id):
        return [charge["tier"] for charge in cluster.charges(task_id)]

    early = cluster.client.submit("answer", {"waits": True}, tenant="acme")
    run("policy", "apply", "all-frontier")
    assert tiers_of(cluster.run("answer", {}, tenant="acme")["id"]) == ["frontier"]
    cluster.http.post(f"/v1/tasks/{early.id}/signals/go", json={"value": "now"}).raise_for_status()
    assert eventually(lambda: tiers_of(early.id)) == ["local"]

    cluster.config["tiers"]["frontier"]["model"] = "newer"
    cluster.write("tierline.yaml", cluster.config)
    cluster.redeploy()
    assert tiers_of(cluster.run("answer", {}, tenant="acme")["id"]) == ["frontier"]
    rows = json.loads(run("report", "--tenant", "acme", "--json"))["tiers"]
    assert [(row["tier"], row["model"], row["calls"]) for row in rows] == [
        ("frontier", "frontier", 1),
        ("frontier", "newer", 1),
        ("local", "local", 1),
    ]
    assert rows[0]["tier_fingerprint"] != rows[1]["tier_fingerprint"]
    assert rows[1]["tier_fingerprint"][:12] in run("report")
