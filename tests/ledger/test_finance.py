"""The finance relations and the report, on a handful of tasks whose figures are known."""

import itertools
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest

from tests.support.cluster import eventually
from tests.support.model_server import Answer
from tierline import InvalidRequest, NotFound

CALL_USD = Decimal("0.0028")
PUBLIC_COLUMNS = {
    "tasks": "task_id key tenant feature workflow policy_version submitted_at state outcome "
    "reworked cost_usd value_usd",
    "charges": "charge_id corrects_charge_id task_id tenant feature workflow step tier provider "
    "model region kind basis purpose input_tokens cached_input_tokens output_tokens cost_usd "
    "posted_at period trace_id span_id",
    "cost_per_resolved_task": "day tenant feature workflow policy_version tasks finished resolved "
    "pending reworked model_steps escalated_steps unpriced_charges cost_usd idle_cost_usd "
    "value_usd cost_per_resolved_usd loaded_cost_per_resolved_usd rework_rate escalation_rate",
    "chargeback": "period tenant feature kind cost_usd",
    "task_latency": "task_id total_ms queue_ms network_ms inference_ms tool_ms waiting_ms "
    "controller_ms hops breached",
}


@pytest.fixture(scope="module")
def cluster(start_cluster):
    return start_cluster(timezone="America/Sao_Paulo")


@pytest.fixture(autouse=True)
def fixed_bill(server):
    def respond(request):
        text = request["messages"][-1]["content"]
        is_rude = text == "hopeless" or (text == "hard" and request["model"] == "cheap")
        return Answer("rude" if is_rude else "Kind.", input_tokens=1000, output_tokens=100)

    server.respond = respond


def report(cluster, *flags):
    return json.loads(cluster.cli("report", "--json", *flags).stdout)


@pytest.mark.parametrize("relation", PUBLIC_COLUMNS)
def test_each_relation_has_its_public_columns(cluster, relation):
    assert (
        cluster.sql(
            f"SELECT {', '.join(PUBLIC_COLUMNS[relation].split())} FROM finance.{relation} LIMIT 0"
        )
        == []
    )


def test_an_empty_report_has_no_ratio(cluster):
    empty = report(cluster, "--tenant", "nobody")
    assert empty["rows"] == []
    assert (empty["total"]["cost_usd"], empty["total"]["cost_per_resolved_usd"]) == ("0", None)
    assert "No task matches" in cluster.cli("report", "--tenant", "nobody").stdout


def test_cost_per_resolved_task_counts_failures_rejections_and_people(cluster):
    def run(text, feature, resolved=True):
        return cluster.run(
            "answer", {"text": text, "resolved": resolved}, tenant="t", feature=feature
        )

    run("easy", "chat")
    run("hard", "chat")
    run("hopeless", "chat")
    run("easy", "mail", resolved=None)
    mended = run("easy", "mail", resolved=False)
    cluster.client.record_outcome(mended["id"], event="corrected", human_minutes=3, value_usd="9.5")

    figures = report(cluster, "--tenant", "t")
    total = figures["total"]
    cost_usd = 7 * CALL_USD + Decimal("1.5")
    assert Decimal(total["cost_usd"]) == cost_usd
    assert Decimal(total["cost_per_resolved_usd"]) == round(cost_usd / 3, 12)
    counts = ("tasks", "finished", "resolved", "pending", "reworked", "model_steps")
    assert [total[name] for name in counts] == [5, 5, 3, 1, 1, 5]
    assert (total["rework_rate"], total["escalation_rate"], total["value_usd"]) == (0.2, 0.4, "9.5")
    assert figures["latency"]["total"]["hops"] == 1.4

    query = "SELECT * FROM finance.cost_per_resolved_task WHERE tenant = 't' ORDER BY feature"
    for row, in_sql in zip(figures["rows"], cluster.sql(query), strict=True):
        assert set(row) >= set(in_sql)
        assert Decimal(row["cost_per_resolved_usd"]) == in_sql["cost_per_resolved_usd"]
    chargeback = cluster.sql(
        "SELECT kind, sum(cost_usd) FROM finance.chargeback WHERE tenant = 't' GROUP BY 1"
    )
    assert {row["kind"]: row["sum"] for row in chargeback} == {
        "model": 7 * CALL_USD,
        "human": Decimal("1.5"),
    }
    table = cluster.cli("report", "--tenant", "t", "--by", "feature").stdout
    assert "total 5 3 $1.52 $0.507 20.0% 40.0%" in " ".join(table.split())


def test_outcomes_give_one_result_in_any_order_and_however_often(cluster):
    soon = datetime.now(UTC) + timedelta(hours=1)
    records = [
        {"event": "resolved", "at": soon, "value_usd": 5, "human_minutes": 2},
        {"event": "corrected", "at": soon + timedelta(days=1), "value_usd": 7},
        {"event": "reopened", "at": soon + timedelta(days=1), "id": "r1", "human_minutes": 4},
    ]
    for number, order in enumerate(itertools.permutations(records)):
        key = f"order-{number}"
        task = cluster.run("answer", {"text": "easy"}, key=key, tenant="orders")
        recorded = [cluster.client.record_outcome(key=key, **record) for record in order * 2]
        assert recorded == [True] * 3 + [False] * 3
        task = cluster.client.task(task["id"]).get()
        assert (task["outcome"], task["reworked"], task["value_usd"]) == ("unresolved", True, "7")
        assert Decimal(task["cost_usd"]) == CALL_USD + 3


def test_a_later_event_resolves_a_failed_task(cluster):
    task = cluster.run("answer", {"text": "hopeless"})
    cluster.client.record_outcome(task["id"], event="resolved")
    assert cluster.client.task(task["id"]).get()["outcome"] == "resolved"


def test_an_event_with_only_a_date_outranks_that_days_own_outcome(cluster):
    task = cluster.run("answer", {"text": "easy"})
    today = cluster.value("SELECT (now() AT TIME ZONE 'America/Sao_Paulo')::date")
    cluster.client.record_outcome(task["id"], event="reopened", at=today)
    assert cluster.client.task(task["id"]).get()["outcome"] == "unresolved"


def test_a_bad_outcome_is_refused(cluster):
    for tenant in ("left", "right"):
        cluster.run("echo", {}, key="shared", tenant=tenant)
    with pytest.raises(InvalidRequest, match="add `tenant`"):
        cluster.client.record_outcome(key="shared", event="resolved")
    with pytest.raises(InvalidRequest, match="add `step`"):
        cluster.client.record_outcome(key="shared", tenant="left", label="billing")
    with pytest.raises(NotFound):
        cluster.client.record_outcome(key="absent", event="resolved")


def test_a_task_belongs_to_its_day_in_the_configured_time_zone(cluster):
    task = cluster.run("echo", {}, tenant="night")
    cluster.sql(
        "UPDATE tierline.tasks SET submitted_at = '2026-03-01 01:00Z' WHERE id = %s", task["id"]
    )
    [row] = report(cluster, "--since", "2026-02-28", "--until", "2026-02-28")["rows"]
    assert (row["day"], row["tenant"]) == ("2026-02-28", "night")


@pytest.mark.parametrize(
    "change", ["UPDATE finance.charges SET cost_usd = 0", "DELETE FROM tierline.charges"]
)
def test_charges_cannot_be_changed(cluster, change):
    with pytest.raises(psycopg.errors.RaiseException, match="append-only"):
        cluster.sql(change)


def test_a_runner_resolves_silent_tasks_and_keeps_the_sums_folded(cluster):
    first = cluster.run("unheard", {}, key="unheard")
    eventually(lambda: cluster.client.task(first["id"]).get()["outcome"] == "resolved")
    redo = cluster.cli("submit", "echo", "{}", "--redo-of", "unheard", "--wait", "--json").stdout
    assert json.loads(redo)["redo_of"] == first["id"]
    eventually(lambda: not cluster.sql("SELECT FROM tierline.changes"))
    [row] = report(cluster, "--workflow", "unheard")["rows"]
    assert (row["tasks"], row["redos"], row["reworked"]) == (1, 1, 1)


def test_minutes_with_no_rate_are_unpriced_and_not_free(cluster):
    cluster.write("tierline.yaml", cluster.config | {"human_usd_per_hour": None})
    cluster.redeploy()
    task = cluster.run("echo", {}, tenant="unpriced")
    cluster.client.record_outcome(task["id"], human_minutes=5)
    [charge] = cluster.charges(task["id"])
    assert (charge["basis"], charge["cost_usd"]) == ("unpriced", None)
    assert "Unpriced charges: 1" in cluster.cli("report").stdout
