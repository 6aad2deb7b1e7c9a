"""Runs the manual's examples, and checks its links."""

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
from tierline.config.model import Webhook
from tierline.config.traces import Traces
from tierline.engines.registry import ConfigFile
from tierline.testing import run_workflow
from tierline_policies.routing.policy import Policy

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert found, f"{page} has no {language} example"
    return found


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


@pytest.mark.parametrize("page", ["docs/workflows.md", "docs/long-tasks.md"])
def test_workflow_examples_pass_their_own_tests(page, tmp_path):
    (tmp_path / "test_example.py").write_text("\n\n".join(blocks(page, "python")))
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def test_the_readmes_workflow_resolves_a_ticket():
    namespace = {}
    exec(blocks("README.md", "python")[0], namespace)
    answers = {"classify": "bug", "reply": "Please restart it, and try again."}
    result = run_workflow(namespace["triage"], {"text": "It crashes."}, answers=answers)
    assert (result.output, result.outcome) == (answers["reply"], "resolved")


def test_submitting_examples_make_tasks(cluster, run_in_project):
    for script in blocks("docs/submitting.md", "sh"):
        run_in_project("bash", "-euc", script)
    for program in blocks("docs/submitting.md", "python"):
        run_in_project(sys.executable, "-c", program)
    eventually(lambda: len(cluster.client.tasks(state="completed")) == 7)


def test_finance_examples_give_rows(cluster, run_in_project):
    cluster.run("triage", {"text": "Where is it?"})
    [script] = blocks("docs/reports.md", "sh")
    assert "estimated savings" in run_in_project("bash", "-euc", script)
    [script] = blocks("docs/finance.md", "sh")
    with psycopg.connect(run_in_project("bash", "-euc", script).strip()) as analyst:
        for query in blocks("docs/finance.md", "sql"):
            assert analyst.execute(query).fetchall()


def test_latency_examples_run(cluster, run_in_project):
    cluster.run("triage", {"text": "Where is it?"})
    [script], [program] = (blocks("docs/latency.md", language) for language in ("sh", "python"))
    assert "dominates" in run_in_project("bash", "-euc", script)
    namespace = {}
    exec(program, namespace)
    assert namespace["chat"].latency_budget.target == 0.95
    [example] = blocks("docs/traces.md", "yaml")
    assert len(Traces.model_validate(yaml.safe_load(example)["traces"]).export) == 2


def test_the_finance_page_names_every_relation(cluster):
    page = (ROOT / "docs/finance.md").read_text()
    for row in cluster.sql("SELECT viewname FROM pg_views WHERE schemaname = 'finance'"):
        assert re.search(rf"^\| [^|]*`{row['viewname']}`", page, re.M), row


def test_the_hardware_examples_post_a_bill(shared_servers, tmp_path):
    [example], [script] = (blocks("docs/hardware.md", language) for language in ("yaml", "sh"))
    config = yaml.safe_load(example) | {"workflows": [Books.__module__]}
    with Books(shared_servers, tmp_path, [{"route": ["gpu"]}], **config) as books:
        printed = [books.cli(*line.split()[1:]).stdout for line in script.splitlines()]
    assert "3 instances" in printed[0]
    assert "box" in printed[1]


@pytest.mark.parametrize(
    ("page", "model"), [("configuration", ConfigFile), ("policies", Policy), ("routing", Policy)]
)
def test_yaml_examples_are_valid(page, model):
    for example in blocks(f"docs/{page}.md", "yaml"):
        model.model_validate(yaml.safe_load(example))


def test_the_budget_examples_put_caps_into_force(cluster, run_in_project):
    [example] = blocks("docs/budgets.md", "yaml")
    cluster.write("tierline.yaml", cluster.config | yaml.safe_load(example))
    [script] = blocks("docs/budgets.md", "sh")
    assert "day (overflow)" in run_in_project("bash", "-euc", script)


def test_the_webhook_example_is_valid():
    [example] = blocks("docs/long-tasks.md", "yaml")
    Webhook.model_validate(yaml.safe_load(example)["webhooks"]["desk"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
