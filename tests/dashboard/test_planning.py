import json
import threading
from decimal import Decimal

import pytest

from tests.support.browser import is_shown_as, new_key
from tests.support.cluster import Cluster
from tests.support.model_server import Answer, ModelServer, last_text

HOSTILE = "<img src=x onerror=alert(1)>"
FLOWS = f"""
from tierline import Run, workflow

@workflow(latency_budget={{"total": "6s"}})
def triage(run: Run, ticket: dict) -> str:
    run.ask("classify", str(ticket["n"]), max_output_tokens=400)
    return run.ask({HOSTILE!r}, "reply", max_output_tokens=400)
"""
AT_ONCE = 6


@pytest.fixture(scope="module")
def cluster(shared_servers, tmp_path_factory):
    together = threading.Barrier(AT_ONCE, timeout=30)

    def respond(request):
        if last_text(request) == "reply":
            return Answer("Done.", input_tokens=50, output_tokens=300)
        together.wait()
        return Answer("billing", input_tokens=10 + int(last_text(request)), output_tokens=5)

    with ModelServer(respond) as server:
        config = {"workflows": ["flows"], "tiers": {"frontier": server.tier()}}
        folder, rules = tmp_path_factory.mktemp("planning"), [{"route": ["frontier"]}]
        with Cluster(shared_servers, folder, config, rules, {"flows.py": FLOWS}) as cluster:
            cluster.empty_page = cluster.http.get("/plan").text
            for task in [cluster.client.submit("triage", {"n": n}) for n in range(AT_ONCE)]:
                task.wait(timeout=60)
            yield cluster


def test_the_plan_is_of_what_ran_and_equals_the_commands(cluster, open_tab):
    tab = open_tab("finance")
    assert tab.go("/plan") == 200
    steps = {row["step"]: row for row in tab.rows("steps")}
    assert steps.keys() == {"triage/classify", f"triage/{HOSTILE}"}
    for step in cluster.sql(
        "SELECT step, sum(cost_usd) * 730 / 24 AS usd, percentile_disc(0.95) WITHIN GROUP "
        "(ORDER BY input_tokens + output_tokens) AS p95 FROM finance.charges GROUP BY 1"
    ):
        row = steps[f"triage/{step['step']}"]
        assert is_shown_as(row["monthly_usd"], step["usd"])
        assert is_shown_as(row["p95_context_tokens"], step["p95"])
    assert steps["triage/classify"]["peak_concurrency"] == str(AT_ONCE)
    plan = json.loads(cluster.cli("plan", "--json").stdout)
    assert tab.figure("verdict") == plan["verdict"]
    assert plan["verdict"].startswith("Stay on the API")
    downloaded = [Decimal(row["monthly_usd"]) for row in tab.download("costs")]
    assert downloaded == [Decimal(row["monthly_usd"]) for row in plan["options"]]


def test_the_form_makes_a_url_without_scripts(open_tab):
    tab = open_tab("engineer", java_script_enabled=False, viewport={"width": 390, "height": 800})
    tab.page.goto("/plan")
    tab.page.get_by_text("Change the inputs").click()
    tab.page.get_by_label("API bill").fill("100")
    tab.page.get_by_role("group", name="CPU").get_by_label("Purchase").fill("1,040")
    tab.page.get_by_label("Purchase").first.press("Enter")
    tab.page.wait_for_url("**api-usd-per-month=100**")
    assert "in the 11th month" in tab.rows("costs")[1]["payback"]
    assert not tab.overflows()


def test_a_mistake_keeps_the_form_and_stays_text(cluster):
    page = cluster.http.get("/plan", params={"input-tokens": '"><script>'}).text
    assert 'role="alert"' in page
    assert 'value="&#34;&gt;&lt;script&gt;"' in page
    assert "<script>" not in page


def test_the_empty_page_offers_the_form(cluster):
    assert "No model steps to plan from yet" in cluster.empty_page
    assert 'name="calls-per-month"' in cluster.empty_page


@pytest.mark.parametrize(("role", "tenant"), [("finance", "acme"), ("submit", None)])
def test_it_is_closed_to_a_tenant_and_to_submitters(cluster, role, tenant):
    headers = {"Authorization": f"Bearer {new_key(cluster, role, tenant)}"}
    assert cluster.http.get("/plan", headers=headers).status_code == 403
