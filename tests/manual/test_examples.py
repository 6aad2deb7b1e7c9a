"""Runs the manual's examples that no feature's own tests run."""

import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import psycopg
import pytest
import yaml

from tests.support.books import Books
from tests.support.cluster import eventually
from tests.support.manual import ROOT, blocks, read
from tierline.config.model import Traces, Webhook
from tierline.engines.registry import ConfigFile
from tierline.testing import run_workflow
from tierline_policies.routing.policy import Policy


@pytest.fixture(scope="module")
def cluster(start_cluster):
    template = files("tierline") / "templates" / "triage"
    project = {name: (template / name).read_text() for name in ("triage.py", "tickets.csv")}
    return start_cluster(workflows=["triage"], files=project)


@pytest.fixture
def run_in_project(cluster, server):
    server.respond = lambda request: (
        '{"value": "delivery"}' if "response_format" in request else "It is on its way to you."
    )
    env = cluster.env | {"PATH": f"{Path(sys.executable).parent}:{cluster.env['PATH']}"}

    def run(*command):
        done = subprocess.run(command, cwd=cluster.folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_workflow_examples_pass_their_own_tests(tmp_path):
    (tmp_path / "test_example.py").write_text("\n\n".join(blocks("product/workflows", "python")))
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True)
    assert b"2 passed" in done.stdout and done.returncode == 0, done.stdout.decode()


def test_the_readmes_workflow_resolves_a_ticket():
    namespace = {}
    exec(blocks(ROOT / "README.md", "python")[0], namespace)
    answers = {"classify": "bug", "reply": "Please restart it, and try again."}
    result = run_workflow(namespace["triage"], {"text": "It crashes."}, answers=answers)
    assert (result.output, result.outcome) == (answers["reply"], "resolved")


def test_submitting_examples_make_tasks(cluster, run_in_project):
    for script in blocks("product/tasks", "sh")[:2]:
        run_in_project("bash", "-euc", script)
    for program in blocks("product/tasks", "python"):
        run_in_project(sys.executable, "-c", program)
    eventually(lambda: len(cluster.client.tasks(state="completed")) == 7)


def test_finance_examples_give_rows(cluster, run_in_project):
    cluster.run("triage", {"text": "Where is it?"})
    script = blocks("finance/costs", "sh")[0]
    assert "estimated savings" in run_in_project("bash", "-euc", script)
    [script] = blocks("finance/costs", "sh", "Query the books with SQL")
    with psycopg.connect(run_in_project("bash", "-euc", script).strip()) as analyst:
        for query in blocks("finance/costs", "sql"):
            assert analyst.execute(query).fetchall()


def test_latency_examples_run(cluster, run_in_project):
    cluster.run("triage", {"text": "Where is it?"})
    [script], [program] = (
        blocks("operators/monitoring", language, "Find where the time goes")
        for language in ("sh", "python")
    )
    assert "dominates" in run_in_project("bash", "-euc", script)
    namespace = {}
    exec(program, namespace)
    assert namespace["chat"].latency_budget.target == 0.95
    [example] = blocks("operators/monitoring", "yaml")
    assert len(Traces.model_validate(yaml.safe_load(example)["traces"]).export) == 2


def test_the_finance_page_names_every_relation(cluster):
    page = read("finance/costs", "Query the books with SQL")
    for row in cluster.sql("SELECT viewname FROM pg_views WHERE schemaname = 'finance'"):
        assert re.search(rf"^\| [^|]*`{row['viewname']}`", page, re.M), row


def test_the_hardware_examples_post_a_bill(shared_servers, tmp_path):
    [example], [script] = (
        blocks("finance/hardware", language, "Price a machine") for language in ("yaml", "sh")
    )
    config = yaml.safe_load(example) | {"workflows": [Books.__module__]}
    with Books(shared_servers, tmp_path, [{"route": ["gpu"]}], **config) as books:
        printed = [books.cli(*line.split()[1:]).stdout for line in script.splitlines()]
    assert "3 instances" in printed[0]
    assert "box" in printed[1]


def test_yaml_examples_are_valid():
    ConfigFile.model_validate(yaml.safe_load(blocks("engineers/models", "yaml")[0]))
    for example in blocks("engineers/policies", "yaml"):
        Policy.model_validate(yaml.safe_load(example))


def test_the_budget_examples_put_caps_into_force(cluster, run_in_project):
    [example] = blocks("finance/budgets", "yaml", "Cap spending")
    cluster.write("tierline.yaml", cluster.config | yaml.safe_load(example))
    apply, release = blocks("finance/budgets", "sh")
    assert "day (overflow)" in run_in_project("bash", "-euc", apply)
    run_in_project("bash", "-euc", release)


def test_the_webhook_example_is_valid():
    [example] = blocks("product/tasks", "yaml")
    Webhook.model_validate(yaml.safe_load(example)["webhooks"]["desk"])
