"""The demo from a wheel, in an environment that cannot see the checkout.

A start is slow, so there are three, in one folder. Two runs have a scripted server as their paid
API, and `--serve` has the stand-in. The local and learned tiers are always the real models.
"""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import venv
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest

from tests.demo.support import descendants, dollars, is_alive, paid_flags, printed, sql
from tests.support.cluster import clean_environment, eventually
from tests.support.model_server import ModelServer, last_text
from tierline.demo.stream import made_up_tickets
from tierline.local.servers import discard

pytestmark = pytest.mark.timeout(600)
CHECKOUT = Path(__file__).parents[2]
TOPICS = made_up_tickets(150)
LOCKED_OUT = '{"text": "I forgot my password."}'
TASKS = """
    SELECT t.tenant, t.workflow, policy_version, input, output, 1 AS tasks,
           outcome = 'resolved' AS resolved, c.*, EXISTS (
               SELECT FROM tierline.attempts a
               WHERE task_id = t.id AND tier = 'learned' AND a.state = 'accepted'
           ) AS served_by_learned
    FROM tierline.tasks t, LATERAL (
        SELECT count(*) FILTER (WHERE tier = 'local') AS "calls to local",
               count(*) FILTER (WHERE tier = 'frontier') AS "calls to frontier",
               coalesce(sum(cost_usd) FILTER (WHERE tier = 'frontier'), 0) AS frontier_usd,
               coalesce(sum(cost_usd), 0) AS cost_usd
        FROM finance.charges WHERE task_id = t.id) c
    ORDER BY submitted_at
"""


def output_of(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("installed")
    output_of(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", home, cwd=CHECKOUT)
    venv.create(home / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "venv/bin/python"]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    output_of(*pip, "install", "--no-deps", "--no-index", *home.glob("*.whl"), cwd=home, env=env)
    # Lends the dependencies. That folder's own .pth files, which name the checkout, are not read.
    [packages] = home.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    yield home
    discard(home / "my demo/.tierline")


@pytest.fixture(scope="module")
def shell(home):
    """Options for a process of a user who has a paid API's key exported."""
    with ModelServer() as paid_api:
        env = clean_environment(
            DEMO_KEY="demo-secret", OPENAI_API_KEY="secret", OPENAI_BASE_URL=paid_api.base_url
        )
        env.pop("PYTHONPATH", None)
        # Other tests have the other core, and a model's threads would wait for each other.
        env |= {"OMP_NUM_THREADS": "1", "TIERLINE_PIN_CORES": "off"}
        yield {"cwd": home, "env": env}
        assert not paid_api.connections


def respond(request):
    text = last_text(request)
    if text in TOPICS:
        # Always wrong on one topic, so that only the labels can teach it.
        return json.dumps({"topic": TOPICS[text].replace("invoice", "refund")})
    if "response_format" in request:
        return '{"customer_wants": "order status"}'
    _, is_reply, facts = text.partition("Facts: ")
    return facts if is_reply else re.search(r"\d{4}", text)[0]


@pytest.fixture(scope="module")
def runs(home, shell):
    """A whole run, then one with little of its cap left; and the ledger after both."""
    folder = home / "my demo"
    with ModelServer(respond) as server:
        demo = [home / "venv/bin/tierline", "demo", "--dir=my demo", *paid_flags(server)]
        first = output_of(*demo, "--tickets=1", "--stream=150", **shell)
        first_usd = server.tally_usd
        # The local and learned tiers' charges count too.
        [[spent_usd]] = [
            r.values() for r in sql(folder, "SELECT sum(cost_usd) FROM finance.charges")
        ]
        cap_usd = round(spent_usd + Decimal("0.003"), 4)
        second = output_of(*demo, "--tickets=4", "--stream=150", f"--cap-usd={cap_usd}", **shell)
    tasks = sql(folder, TASKS)
    tenants = sorted({task["tenant"] for task in tasks})
    return SimpleNamespace(
        outputs=[first, second],
        tasks=[[task for task in tasks if task["tenant"] == tenant] for tenant in tenants],
        server=server,
        first_usd=first_usd,
        cap_usd=cap_usd,
    )


def total(tasks, column):
    return sum(task[column] for task in tasks)


def rounded(amount_usd):
    return Decimal(f"{amount_usd:.3g}")


def test_the_checkout_is_not_imported(home, shell):
    script = "import sys, tierline; print(tierline.__file__, *sys.path, sep='\\n')"
    package, *paths = output_of(home / "venv/bin/python", "-c", script, **shell).splitlines()
    assert Path(package).is_relative_to(home)
    assert str(CHECKOUT / "controller") not in paths


def test_a_paid_run_says_what_it_will_do(runs):
    introduction = runs.outputs[0].partition("Starting Postgres")[0]
    assert "a PAID API, capped at $0.50 a day" in introduction
    assert "up to 150 more tickets.\nEach of those may be one paid call" in introduction
    assert "stand-in" not in runs.outputs[0]
    assert "The tickets and their labels are made up." in runs.outputs[0]
    assert {headers["Authorization"] for headers in runs.server.headers} == {"Bearer demo-secret"}


@pytest.mark.parametrize(("run", "tickets"), [(0, 1), (1, 4)])
def test_the_comparison_is_the_ledgers_for_that_run(runs, run, tickets):
    output = runs.outputs[run]
    policies = [
        [task for task in runs.tasks[run] if task["policy_version"].startswith(name)]
        for name in ("all-frontier@", "tiered@")
    ]
    assert [len(tasks) for tasks in policies] == [tickets, tickets]
    for label in ("tasks", "resolved", "calls to local", "calls to frontier"):
        assert printed(output, label) == [str(total(tasks, label)) for tasks in policies]
    for index, tasks in enumerate(policies):
        cost_usd, resolved = total(tasks, "cost_usd"), total(tasks, "resolved")
        assert dollars(printed(output, "cost")[index]) == rounded(cost_usd)
        each_usd = rounded(cost_usd / resolved) if resolved else None
        assert dollars(printed(output, "COST PER RESOLVED TASK")[index]) == each_usd


def test_both_policies_resolve_a_ticket_and_one_tries_the_local_tier(runs):
    assert printed(runs.outputs[0], "resolved") == ["1", "1"]
    assert [calls != "0" for calls in printed(runs.outputs[0], "calls to local")] == [False, True]
    assert "could not be served" not in runs.outputs[0]
    assert "Failed tasks" not in runs.outputs[0]


def test_the_learned_tier_takes_over_once_it_is_certified(runs):
    output = runs.outputs[0]
    stream = [task for task in runs.tasks[0] if task["workflow"] == "triage"]
    batches = [stream[start : start + 15] for start in range(0, len(stream), 15)]
    rows = re.findall(r"^ *\d+-\d+ +(\d+%) +(\d+%) +(\S+)$", output, re.MULTILINE)
    for (served, accuracy, each), tasks in zip(rows, batches, strict=True):
        right = sum(task["output"] == {"topic": TOPICS[task["input"]["text"]]} for task in tasks)
        assert right == total(tasks, "resolved")
        assert served == f"{total(tasks, 'served_by_learned') / 15:.0%}"
        assert accuracy == f"{right / 15:.0%}"
        assert dollars(each) == rounded(total(tasks, "cost_usd") / right)

    labels = int(re.search(r"-- certified after (\d+) labels: min_accuracy 0.7 ", output)[1])
    before, after = stream[:labels], stream[labels:]
    assert (total(before, "served_by_learned"), len(after)) == (0, 30)
    assert total(after, "served_by_learned") >= 24 <= total(after, "resolved")
    assert total(after, "cost_usd") < total(before[-30:], "cost_usd") / 2
    status = output.partition("$ tierline policy status")[2]
    assert "(rule 1): min_accuracy 0.7 at 0.95 confidence\n  Certified since" in status
    assert f"Labels: {len(stream)} census" in status


def test_the_cap_holds_across_runs(runs):
    assert re.search(r"could not be served: \d+\. .*daily cap", runs.outputs[1])
    assert 0 < runs.first_usd < runs.server.tally_usd <= runs.cap_usd
    assert sum(total(tasks, "frontier_usd") for tasks in runs.tasks) == runs.server.tally_usd


def test_a_run_that_does_not_certify_says_so_and_why(runs):
    act = runs.outputs[1].partition("A learned tier takes over")[2]
    assert re.search(r"Failed tasks: 15\. .*daily cap", act)
    assert re.search(r"This run earned no certificate in (15|30) tickets", act)
    assert "certified after" not in act
    assert "Certified since" not in act


def test_the_commands_to_go_on_work_as_printed(home, shell, runs):
    output = runs.outputs[0]
    serve, *commands, _ = re.findall(r"^  (.+)$", output.partition("To go on")[2], re.MULTILINE)
    log = home / "serve.log"
    with log.open("w") as file:
        server = subprocess.Popen(["sh", "-c", f"exec {serve}"], stdout=file, stderr=file, **shell)
    try:
        eventually(lambda: "Up at" in log.read_text() or server.poll() is not None, timeout_s=200)
        assert server.poll() is None, log.read_text()
        started = descendants(server)
        with httpx2.Client(follow_redirects=True) as browser:
            page = browser.get(re.search(r"Dashboard: (\S+)", log.read_text())[1])
            assert "all-frontier@" in page.text
            assert browser.get(page.url.join("/static/plotly.min.js")).is_success
        # So that the stand-in, too, is known to answer the stream's step.
        commands.append(f"{home}/venv/bin/tierline submit triage '{LOCKED_OUT}' --wait")
        answers = output_of("sh", "-ec", "\n".join(commands), **shell)
    finally:
        server.send_signal(signal.SIGINT)
        server.wait()
    for expected in ("look_up", "all-frontier@", '"order": "4417"', "Certified since", '"login"'):
        assert expected in answers
    assert server.returncode == 0
    eventually(lambda: not any(map(is_alive, started)))
