import json
import signal
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from unittest.mock import Mock

import pytest

from tests.evals import flows
from tests.evals.conftest import TICKETS
from tests.support.books import CHEAP_PRICE, api_tier
from tierline.base.errors import InvalidRequest
from tierline.evals.schedule import keep_evals
from tierline.ledger.bookkeeping import fold_changes
from tierline.tasks.control import RetryOptions, retry_task
from tierline.tasks.leases import Leases
from tierline.tasks.reading import TaskFilter, list_tasks
from tierline.tasks.submissions import Submission, submit

HOOKS = {"desk": {"url": "http://desk.invalid/", "secret_env": "UNUSED"}}
UNFINISHED = "SELECT count(*) FROM tierline.tasks WHERE finished_at IS NULL"


def test_a_change_is_paired_and_a_failed_gate_is_no_baseline(evals):
    evals.errs_on["frontier"] = ["0"]
    [first] = evals.eval()
    assert first["figures"]["accuracy"] == pytest.approx(
        {"value": 0.9, "low": 0.5958, "high": 0.9821}, abs=1e-4
    )
    assert first["results"][0]["why"] == "the output is 'B', not 'A'"
    assert Decimal(first["figures"]["cost_usd"]) == evals.value(
        "SELECT sum(cost_usd) FROM finance.charges"
    )

    evals.errs_on["frontier"] = ["1", "2", "3"]
    [second] = evals.eval("--max-drop", "10%", status=1)
    change = second["change"]
    assert (change["broke"], change["mended"]) == (["t1", "t2", "t3"], ["t0"])
    assert change["accuracy"] == pytest.approx(
        {"value": -0.2, "low": -0.5555, "high": 0.2221}, abs=1e-4
    )
    assert second["failures"] == ["accuracy fell 20.0 points, more than 10.0"]
    assert "broke: t1, t2, t3" in evals.cli("eval").stdout
    assert evals.eval("--max-drop", "0.1", status=1)[0]["change"]["since"]["run"] == 1
    evals.eval("--max-drop", "0.1", "--accept")
    assert evals.eval("--max-drop", "0")[0]["change"]["since"]["run"] == 5

    evals.define(TICKETS + "new,b,B\n")
    [changed] = evals.eval()
    assert changed["change"] is None
    assert "The set has changed since run 6" in changed["notes"][0]


def test_targets_and_a_new_policy_in_force(evals):
    evals.define("text,topic\na0,a\nb1,b\n", steps={"classify": "topic"})
    evals.errs_on["cheap"] = ["0"]
    (evals.folder / "next.yaml").write_text("name: next\nrules: [{route: [cheap]}]")
    runs = evals.eval("--policy", "in-force", "--policy", "next.yaml", "--tier", "frontier")
    assert [(run["target"], run["figures"]["right"]) for run in runs] == [
        ("in-force", 2),
        ("policy next", 1),
        ("tier frontier", 2),
    ]
    assert evals.cli("policy", "apply", "next.yaml").exit_code == 0
    [run] = evals.eval("--save", "base.json")
    assert run["change"]["since"]["policy_version"] == runs[0]["policy_version"]
    assert run["change"]["broke"] == ["line 2"]

    assert evals.cli("policy", "rollback").exit_code == 0
    saved = (evals.folder / "base.json").read_text()
    flags = ("--baseline", "base.json", "--save", "base.json", "--max-cost-rise", "50%")
    assert evals.eval(*flags, status=1)[0]["failures"] == ["cost rose 1900.0%, more than 50.0%"]
    assert (evals.folder / "base.json").read_text() == saved
    evals.define("text\na0\nb1\n", must_resolve=True)
    stale = evals.cli("eval", *flags)
    assert (stale.exit_code, "has changed since the baseline" in stale.stderr) == (2, True)
    assert evals.eval()[0]["results"][1]["why"] == "the workflow did not resolve it"


def test_nothing_acts_waits_or_tells_anyone(evals, monkeypatch):
    given = {"refund": "done", "send": "done"}
    by_order = [
        {"tool": "refund", "with": {"order": "A2", "rush": False}, "returns": "two"},
        {"tool": "refund", "returns": "other"},
    ]
    right = [
        *(
            {"input": way, "tools": given, "expected": "done"}
            for way in ("call", "agent", "as_step")
        ),
        {"input": "map", "tools": by_order, "expected": ["other", "two"]},
        {"input": "caught", "tools": [{"tool": "refund", "raises": "no"}], "expected": "caught"},
        {"input": "safe", "expected": "found A1"},
        {"input": "draft", "expected": "draft"},
        {"input": "draft", "signals": {"approve": "edit"}, "expected": "edit"},
        {"input": "wait", "signals": {"paid": 7}, "expected": 7},
        {"input": "timeout", "expected": None},
    ]
    ways = (
        "call",
        "caught",
        "map",
        "agent",
        "as_step",
        "plain",
        "thread",
        "pool",
        "nested",
        "wait",
    )
    wrong = [{"input": way, "expected": "caught"} for way in ways]
    evals.configure(webhooks=HOOKS)
    evals.define("\n".join(map(json.dumps, right + wrong)), "set.jsonl", "acting")
    whys = [result["why"] for result in evals.eval()[0]["results"]]
    assert whys[: len(right)] == [None] * len(right)
    assert all("an eval does not" in why for why in whys[len(right) :]), whys
    assert flows.acts == []
    assert evals.sql("SELECT step FROM finance.charges WHERE kind <> 'model'") == [
        {"step": "look_up"}
    ]
    assert not evals.sql("SELECT 1 FROM tierline.deliveries")
    assert not evals.sql("SELECT 1 FROM tierline.events WHERE type = 'question'")

    failed = evals.value("SELECT id FROM tierline.tasks WHERE input::text ~ 'plain'")
    redo = Submission(workflow="acting", input="call", redo_of=str(failed))
    with pytest.raises(InvalidRequest, match="redo_of"):
        submit(evals.database, evals.project, redo)
    retry_task(evals.database, evals.project.catalog, failed, RetryOptions(fresh=True))
    evals.run_queued()
    assert (flows.acts, evals.value(UNFINISHED)) == ([], 0)

    # The pool's one worker was started by the eval.
    submit(evals.database, evals.project, Submission(workflow="acting", input="pool"))
    evals.run_queued()
    assert flows.acts.pop() == "A1"

    monkeypatch.setattr("tierline.evals.effects._MOST_SKIPPED_WAITS", 5)
    evals.define("way,expected\npoll,x\n", workflow="acting")
    done = evals.cli("eval")
    assert (done.exit_code, "comes round without end" in done.stdout) == (2, True)


def test_a_cost_that_is_not_known_is_not_shown_as_exact(evals):
    assert evals.eval()[0]["inexact_charges"] == 0
    evals.errs_on["frontier"] = ["usage"]
    [run] = evals.eval()
    assert run["inexact_charges"] == 10
    shown = evals.cli("eval", "--show", str(run["run"])).stdout
    assert "~$" in shown and "10 of its charges are estimated or unpriced" in shown
    assert evals.cli("eval", "--history").stdout.count("~$") == 1


def test_an_evals_process_takes_no_other_task_and_lets_its_tenants_go_first(evals):
    def leases(purpose):
        return Leases(evals.database, purpose, evals.project.catalog.versions(), 60, 1, purpose)

    evals.define("text,expected\na,A\n", every="1d", budget_usd=1)
    keep_evals(evals.database, Mock(), evals.project)
    evals.sql("UPDATE tierline.eval_schedules SET last_at = last_at - interval '1 day'")
    keep_evals(evals.database, Mock(), evals.project)
    assert leases("serve").claim() is None
    for tenant in ("default", "other"):
        job = Submission(workflow="triage", input={"text": "a"}, tenant=tenant)
        submit(evals.database, evals.project, job)
    assert leases("eval").claim() is None
    assert leases("serve").claim().task.tenant == "default"
    assert leases("eval").claim().task.purpose == "eval"
    assert leases("eval").claim() is None


def test_evals_are_in_the_books_and_not_in_productions_figures(evals):
    box = api_tier("own", {"usd_per_hour": 100})
    evals.configure(tiers={"frontier": box, "cheap": api_tier("small", CHEAP_PRICE)})
    submit(evals.database, evals.project, Submission(workflow="triage", input={"text": "a"}))
    evals.run_queued()
    production = [
        "SELECT sum(tasks) t, sum(resolved) r, sum(model_steps) m, sum(cost_usd) c "
        "FROM finance.cost_per_resolved_task",
        "SELECT * FROM finance.rework",
        "SELECT * FROM finance.task_latency",
        "SELECT * FROM finance.call_latency",
        "SELECT sum(lines) FROM tierline.time_sums_now",
        "SELECT sum(lines) FROM tierline.distribution_sums_now",
        "SELECT count(*) FROM tierline.observations WHERE workflow IS NOT NULL",
    ]
    before = list(map(evals.sql, production))
    evals.eval("--tier", "cheap", "--tier", "frontier")
    assert list(map(evals.sql, production)) == before
    assert len(list_tasks(evals.database, TaskFilter())) == 1
    assert len(list_tasks(evals.database, TaskFilter(purpose="eval"))) == 20

    evals.sql("UPDATE tierline.machine_scale SET since = since - interval '1 min'")
    assert evals.cli("hardware", "post").exit_code == 0
    for _ in range(2):
        [ledger] = evals.sql(
            "SELECT sum(cost_usd) AS whole, "
            "sum(cost_usd) FILTER (WHERE purpose = 'eval') AS evals, "
            "count(*) FILTER (WHERE kind = 'idle') AS idle FROM finance.charges"
        )
        assert ledger.pop("idle") == 2
        for relation, whole, part in [
            ("cost_per_resolved_task", "cost_usd + idle_cost_usd + eval_cost_usd", "eval_cost_usd"),
            ("chargeback", "cost_usd", "eval_cost_usd"),
            ("spend", "cost_usd", "cost_usd * (purpose = 'eval')::int"),
        ]:
            query = f"SELECT sum({whole}) AS whole, sum({part}) AS evals FROM finance.{relation}"
            assert evals.sql(query) == [ledger]
        assert evals.value("SELECT sum(cost_usd) FROM finance.margin") == ledger["whole"]
        fold_changes(evals.database)
    assert any(warning.startswith("Evals: $") for warning in evals.report()["warnings"])


def test_results_need_no_content(evals):
    evals.configure(retention={"content": "task_end"})
    evals.errs_on["frontier"] = ["4"]
    [run] = evals.eval()
    assert (run["figures"]["right"], run["results"][4]["why"]) == (9, "(its content is gone)")
    assert not evals.sql("SELECT 1 FROM tierline.tasks WHERE eval_case IS NOT NULL")
    for table in ("tasks", "steps", "eval_runs", "eval_cases"):
        assert not evals.sql(f"SELECT 1 FROM tierline.{table} t WHERE t::text ~ 'secret'")


def test_what_cannot_run_ends_cleanly_with_its_own_status(evals, monkeypatch):
    def problem(*flags):
        [run] = evals.eval(*flags, status=2)
        assert (run["state"], run["baseline"], evals.value(UNFINISHED)) == ("aborted", False, 0)
        return run["problem"]

    assert "the run's cap" in problem("--budget-usd", "0.0008", "--concurrency", "1")
    assert 0 < evals.value("SELECT sum(cost_usd) FROM finance.charges") <= Decimal("0.0008")
    evals.configure(budgets=[{"per": "day", "usd": 0}])
    assert "met a cap" in problem()
    evals.configure(budgets=[], residency={"pii": ["eu"]})
    evals.define(data_class="pii")
    assert "no case completed (TierUnavailable)" in problem()
    evals.define()
    evals.configure(tiers={"frontier": api_tier("big", CHEAP_PRICE, retries=0)})
    evals.errs_on["frontier"] = ["all"]
    assert "a tier was down" in problem()
    evals.errs_on["frontier"] = ["busy"]
    assert "a tier was down for t1" in problem()
    monkeypatch.setattr(evals, "run_queued", lambda: None)
    assert "did not end in time" in problem("--timeout", "1ms")

    monkeypatch.setattr(evals, "run_queued", lambda: signal.raise_signal(signal.SIGINT))
    assert (evals.cli("eval").exit_code, evals.value(UNFINISHED)) == (130, 0)

    def lose_runners():
        evals.sql("DELETE FROM tierline.runners")
        evals.sql("UPDATE tierline.tasks SET due_at = due_at - interval '2 min'")

    monkeypatch.setattr(evals, "run_queued", lose_runners)
    assert "no runner is left" in problem()
    refused = evals.cli("eval")
    assert (refused.exit_code, "no runner has version 1" in refused.stderr) == (2, True)


def test_a_gate_does_not_score_a_fallback(evals):
    evals.define("text,expected\na0,A\n")
    own, down = api_tier("own", {"usd_per_hour": 1}), api_tier("big", CHEAP_PRICE, retries=0)
    evals.configure(tiers={"frontier": down, "cheap": own})
    (evals.folder / "p.yaml").write_text(
        "name: p\nout_of_money: local\nrules: [{route: [frontier, cheap]}]"
    )

    def problem(*flags):
        return evals.eval("--policy", "p.yaml", *flags, status=2)[0]["problem"]

    assert "the run's cap" in problem("--budget-usd", "0.0000001")
    evals.errs_on["frontier"] = ["all"]
    assert "a tier was down" in problem()
    evals.errs_on["frontier"] = []
    evals.sql("UPDATE tierline.tier_health SET failures = 5, probe_at = now() + interval '1 h'")
    assert "a tier was down" in problem()


def test_a_schedule_runs_once_among_runners_and_alerts(evals):
    evals.configure(webhooks=HOOKS)
    evals.define(every="1d", budget_usd=1, gate={"min_accuracy": 0.95})
    evals.errs_on["frontier"] = ["0"]

    def keep(days_later=0):
        evals.sql(
            "UPDATE tierline.eval_schedules SET last_at = last_at - %s * interval '1 day'",
            days_later,
        )
        with ThreadPoolExecutor() as runners:
            list(runners.map(lambda _: keep_evals(evals.database, Mock(), evals.project), range(4)))
        return [row["state"] for row in evals.sql("SELECT state FROM tierline.eval_runs")]

    assert keep() == []
    assert keep(days_later=1) == ["running"]
    assert evals.value("SELECT count(*) FROM tierline.tasks WHERE state = 'queued'") == 4
    evals.run_queued()
    assert keep() == ["failed"]
    [alert] = evals.sql("SELECT type, details FROM tierline.deliveries")
    assert alert["type"] == "quality_alert"
    assert "accuracy is 90.0%, below 95.0%" in alert["details"]["message"]
    (evals.folder / "set.csv").unlink()
    assert keep(days_later=1) == ["failed"]
    assert evals.value("SELECT count(*) FROM tierline.quality_alerts") == 2
