import json
import shutil
import threading
from decimal import Decimal

import pytest

from tests.support.cluster import eventually
from tests.support.model_server import Answer
from tests.support.receiver import Receiver

# A hundred of the racing tasks' calls: 100 x (8 x $2 + 50 x $8) for a million tokens.
CAP_USD = Decimal("0.0416")
BUDGETS = [
    {"tenant": "racing", "per": "month", "usd": str(CAP_USD), "alert_at": [0.5, 0.9, 1]},
    {"tenant": "broke", "per": "day", "usd": 0},
    {"tenant": "patient", "per": "day", "usd": 0},
]
RULES = [
    {"when": {"step": "thrifty"}, "route": ["strong"], "out_of_money": "local"},
    {"when": {"step": "patient"}, "route": ["strong"], "out_of_money": "wait"},
    {"when": {"step": "owned"}, "route": ["gpu"]},
    {"when": {"step": "careful", "budget_left_usd": {"max": 0.01}}, "route": ["gpu"]},
    {"route": ["strong"]},
]


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def cluster(start_cluster, module_model_server, receiver):
    tiers = {
        "strong": module_model_server.tier(model="strong"),
        "gpu": module_model_server.tier(model="gpu", price={"usd_per_hour": 2}),
    }
    webhooks = {"finance": receiver.webhook("/alerts", events=["budget_alert"])}
    return start_cluster(rules=RULES, tiers=tiers, budgets=BUDGETS, webhooks=webhooks)


def set_budgets(cluster, budgets):
    cluster.write("tierline.yaml", cluster.config | {"budgets": budgets})
    assert "Now in force" in cluster.cli("budget", "apply").stdout


def test_a_tasks_budget_stops_the_call_that_would_pass_it(cluster):
    task = cluster.run("spend", {"calls": 5})
    assert task["cost_usd"] == "0.003"
    assert task["error"] == (
        "BudgetExceeded: step 'find_order': it could cost $0.001, and $0 is left of the task's "
        "budget of $0.003; raise the cap, or lower max_output_tokens"
    )
    handle = cluster.client.task(task["id"])
    handle.retry(budget_usd="0.01")
    assert handle.wait(60)["cost_usd"] == "0.005"


def test_a_submitter_can_lower_a_budget_and_not_raise_it(cluster):
    job = {"calls": 5, "catch": True}
    assert cluster.run("spend", job, budget_usd="0.002")["output"] == 2
    assert cluster.run("spend", job, budget_usd="1")["output"] == 3


def test_500_tasks_on_three_runners_race_for_a_cap_that_covers_a_fifth(cluster, server, receiver):
    server.respond = lambda request: Answer("Hello.", input_tokens=8, output_tokens=50, work_s=0.3)
    cluster.kill("runner")
    for _ in range(500):
        cluster.client.submit("answer", {"text": "Hi"}, tenant="racing")
    # Until all three are up the cap is merely held, so that they really do race for it.
    cluster.sql(
        "UPDATE tierline.account_parts SET held_usd = 1 WHERE account_id = %s",
        account := cluster.value(
            "SELECT id FROM tierline.settings, tierline.account_for(caps -> 0)"
        ),
    )
    for name in ("runner", "second", "third"):
        cluster.start(name, "worker")
    eventually(lambda: cluster.value("SELECT count(DISTINCT runner_id) FROM tierline.tasks") == 3)
    cluster.sql("UPDATE tierline.account_parts SET held_usd = 0 WHERE account_id = %s", account)
    eventually(lambda: not cluster.sql("SELECT FROM tierline.tasks WHERE finished_at IS NULL"), 120)
    raced = cluster.sql("SELECT error FROM tierline.tasks WHERE tenant = 'racing'")
    errors = [task["error"] for task in raced if task["error"]]

    print(f"billed {server.tally_usd} of {CAP_USD} in {len(server.requests)} calls")
    assert CAP_USD * Decimal("0.9") <= server.tally_usd <= CAP_USD
    assert len(errors) == 500 - len(server.requests)
    assert all("the monthly cap of $0.0416 on tenant racing" in error for error in errors)
    cluster.assert_books_balance()
    [listed, *_] = json.loads(cluster.cli("budget", "list", "--json").stdout)
    assert (Decimal(listed["spent_usd"]), listed["held_usd"]) == (server.tally_usd, "0")

    eventually(lambda: not cluster.sql("SELECT 1 FROM tierline.deliveries"))
    alerts = receiver.got("/alerts", tenant="racing")
    assert sorted(alert["data"]["share"] for alert in alerts) == [0.5, 0.9, 1]
    assert cluster.value("SELECT count(*) FROM tierline.events WHERE type = 'budget_alert'") == 3
    assert cluster.run("answer", {"text": "Hi"}, tenant="other")["state"] == "completed"
    cluster.kill("second")
    cluster.kill("third")


def test_with_the_money_gone_a_step_fails_or_goes_to_hardware_that_is_paid_for(cluster, server):
    def run(step):
        return cluster.run("ask", {"step": step}, tenant="broke")

    assert run("plain")["error"].startswith("BudgetExceeded")
    assert [run(step)["state"] for step in ("thrifty", "owned")] == ["completed"] * 2
    assert [request["model"] for request in server.requests] == ["gpu", "gpu"]


def test_a_task_that_waits_for_money_is_woken_by_a_raised_cap(cluster, server):
    handle = cluster.client.submit("ask", {"step": "patient"}, tenant="patient")
    assert eventually(lambda: handle.get()["waiting_for"]) == "room under a cap"
    assert not server.requests
    set_budgets(cluster, [*BUDGETS[:2], BUDGETS[2] | {"usd": 1}])
    assert handle.result(60) == "A fine answer."
    # Nothing raises a task's own budget while it waits.
    own = cluster.run("ask", {"step": "patient"}, tenant="patient", budget_usd=0)
    assert own["error"].startswith("BudgetExceeded")


def test_a_rule_can_match_on_the_budget_left(cluster, server):
    for budget_usd in (None, "0.5", "0.005"):
        cluster.run("ask", {"step": "careful"}, budget_usd=budget_usd)
    assert [request["model"] for request in server.requests] == ["strong", "strong", "gpu"]


def test_a_bill_above_the_hold_is_recorded_whole_and_flagged(cluster, server):
    server.respond = lambda request: Answer("Hello.", output_tokens=100_000)
    task = cluster.run("ask", {"step": "plain"}, budget_usd="0.01")
    [charge] = cluster.charges(task["id"])
    assert (charge["cost_usd"], charge["over_hold"]) == (server.tally_usd, True)
    assert cluster.value("SELECT count(*) FROM finance.charges WHERE over_hold") == 1


def test_a_cap_added_in_mid_period_counts_what_was_already_spent(cluster):
    cluster.run("spend", {"calls": 2}, feature="late")
    set_budgets(cluster, [{"feature": "late", "per": "day", "usd": "0.003"}])
    assert cluster.run("spend", {"calls": 2, "catch": True}, feature="late")["output"] == 1
    cluster.assert_books_balance()


def test_calls_that_break_count_against_a_cap_at_their_worst(cluster, server):
    server.respond = lambda request: Answer("Hi", input_tokens=8, output_tokens=50, is_cut=True)
    set_budgets(cluster, [{"tenant": "broken", "per": "day", "usd": "0.002"}])
    for _ in range(3):
        cluster.run("ask", {"step": "plain"}, tenant="broken")
    assert 0 < server.tally_usd <= Decimal("0.002")
    cluster.assert_books_balance()


def test_a_cap_added_while_calls_are_in_flight_counts_their_holds(cluster, server):
    released = threading.Event()
    server.respond = lambda r: released.wait(60) and Answer("Hi", input_tokens=8, output_tokens=50)

    def submit_three():
        return [cluster.client.submit("ask", {"step": "plain"}, tenant="mid") for _ in range(3)]

    handles = submit_three()
    eventually(lambda: len(server.requests) == 3)
    set_budgets(cluster, [{"tenant": "mid", "per": "day", "usd": "0.002"}])
    handles += submit_three()
    eventually(lambda: all(handle.get()["state"] != "queued" for handle in handles))
    released.set()
    for handle in handles:
        handle.wait(60)
    assert server.tally_usd <= Decimal("0.002")


def test_a_cap_on_an_unknown_workflow_is_refused(cluster):
    typo = {"workflow": "anser", "per": "day", "usd": 1}
    cluster.write("tierline.yaml", cluster.config | {"budgets": [typo]})
    assert "did you mean 'answer'?" in cluster.cli("budget", "apply").stderr


def test_a_restart_undoes_nothing_that_was_applied_from_a_copy(cluster, tmp_path):
    set_budgets(cluster, [])
    copy = shutil.copytree(cluster.folder, tmp_path / "copy")
    caps = [{"tenant": "far", "per": "day", "usd": 3}]
    (copy / "tierline.yaml").write_text(json.dumps(cluster.config | {"budgets": caps}))
    (copy / "policy.yaml").write_text("{name: laptop, rules: [{route: strong}]}")
    for command in (["budget", "apply"], ["policy", "apply", "--force"]):
        assert cluster.cli(*command, "--config", copy).returncode == 0
    cluster.redeploy()
    assert "far" in cluster.cli("budget", "list").stdout
    assert cluster.run("echo", {})["policy_version"].startswith("laptop@")
