"""An engineer's path: routing, latency, floors, the curve, and rolling a policy back."""

import csv
import io
import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import pytest

from tests.support.books import CHEAP_PRICE
from tests.support.browser import is_shown_as, new_key
from tests.support.cluster import Cluster, eventually
from tests.support.model_server import Answer, ModelServer, last_text
from tierline.canary.canaries import start_canary
from tierline.db.database import Database
from tierline.project.policies import apply_policy, current_version
from tierline.reports.figures import duration
from tierline_policies.canary.verdict import Tolerances
from tierline_policies.routing.policy import Policy

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"
PAGES = ("/routing", "/latency", "/floors", "/curve", "/policies")
FLOWS = """
import json
from tierline import Run, workflow

@workflow(latency_budget={"total": "60s", "hops": 2})
def triage(run: Run, ticket: dict):
    return run.ask("classify", json.dumps(ticket), max_output_tokens=20)

@workflow(latency_budget={"hops": 1})
def reply(run: Run, ticket: dict):
    run.ask("draft", json.dumps(ticket), check=lambda text: text == "a", max_output_tokens=20)
    run.resolve()
"""
RULES = [
    {"when": {"step": "classify"}, "route": ["cheap", "frontier"], "floor": {"min_accuracy": 0.7}},
    {"route": ["cheap", "frontier"], "repairs": 0},
]


def respond(request):
    """The right answer is `a`. The cheap tier gives what the ticket says, as sure as it says."""
    ticket = json.loads(last_text(request))
    is_cheap = request["model"] == "small"
    text = ticket["cheap"] if is_cheap else "a"
    return Answer(text, input_tokens=600, output_tokens=8, logprob=math.log(ticket["score"]))


def run_tickets(cluster, count, seed):
    draw = random.Random(seed)
    scores = [draw.betavariate(4, 1) for _ in range(count)]
    tickets = [{"score": s, "cheap": "a" if draw.random() < s else "b"} for s in scores]
    for task in [cluster.client.submit("triage", ticket, tenant="acme") for ticket in tickets]:
        task.wait(timeout=60)
        label = {"step": "classify", "label": "a", "source": "census"}
        record = {"task_id": str(task.id), "event": "resolved", **label}
        assert cluster.http.post("/v1/outcomes", json=record).is_success


@pytest.fixture(scope="module")
def cluster(shared_servers, tmp_path_factory):
    with ModelServer(respond) as server:
        config = {
            "workflows": ["flows"],
            "runner": {"region": "eu"},
            "tiers": {
                "cheap": server.tier(model="small", price=CHEAP_PRICE, region="eu"),
                "frontier": server.tier(),
            },
        }
        folder = tmp_path_factory.mktemp("engineering")
        with Cluster(shared_servers, folder, config, RULES, {"flows.py": FLOWS}) as cluster:
            cluster.when_empty = {p: cluster.http.get(p).text for p in PAGES if p != "/curve"}
            yield cluster


@pytest.fixture(scope="module", autouse=True)
def database(cluster):
    with closing(Database(cluster.database_url)) as database:
        for answer in "aaabb":
            cluster.run("reply", {"score": 0.9, "cheap": answer}, tenant=HOSTILE, feature=HOSTILE)
        run_tickets(cluster, 80, seed=1)
        yield database


def client_of(cluster, role, tenant=None):
    headers = {"Authorization": f"Bearer {new_key(cluster, role, tenant)}"}
    return httpx2.Client(base_url=cluster.url, headers=headers, timeout=60)


def table(http, path, table_id, **query):
    response = http.get(path, params={"download": table_id, **query})
    assert response.status_code == 200, response.text
    return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))


def confirmation(http, **query):
    page = http.get("/policies/roll-back", params=query).text
    form = page.partition('id="confirm"')[2].partition("</form>")[0]
    return dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form))


def policy(name, *route):
    return Policy.model_validate({"name": name, "rules": [{"route": list(route)}]})


def test_empty_pages_say_what_to_do_next(cluster):
    assert "tierline submit" in cluster.when_empty["/routing"]
    assert "tierline submit" in cluster.when_empty["/latency"]
    assert "Rule 1 has a floor, and no step has run" in cluster.when_empty["/floors"]
    assert "Roll back" not in cluster.when_empty["/policies"]
    assert "nothing to roll back" in cluster.http.get("/policies/roll-back").text


def test_routing_and_latency_are_what_sql_says(cluster, open_tab):
    tab = open_tab("engineer")
    tab.go("/routing")
    answers = cluster.sql("""
        SELECT s.name, tier, count(*) FILTER (WHERE a.state = 'accepted') AS accepted,
               count(*) FILTER (WHERE a.state = 'rejected') AS rejected
        FROM tierline.attempts a JOIN tierline.steps s ON s.id = step_id
        WHERE purpose = 'serve' GROUP BY 1, 2""")
    shown = {(row["step"], row["tier"]): row for row in tab.rows("routing-by-step")}
    assert {key: (int(row["accepted"]), int(row["rejected"])) for key, row in shown.items()} == {
        (row["name"], row["tier"]): (row["accepted"], row["rejected"]) for row in answers
    }
    assert shown["draft", "cheap"]["rejected_share"] == "40.0%"
    assert shown["draft", "frontier"]["served_share"] == "40.0%"
    rate = cluster.value("SELECT avg(escalated::int) FROM tierline.steps WHERE kind = 'model'")
    assert is_shown_as(tab.figure("escalation_rate"), rate)
    assert sum(series["y"][-1] for series in tab.drawn("tier-mix").values()) == pytest.approx(1)

    tab.follow("Latency")
    p95_ms = cluster.value(
        "SELECT percentile_disc(0.95) WITHIN GROUP (ORDER BY total_ms)::float "
        "FROM finance.task_latency JOIN finance.tasks USING (task_id) WHERE workflow = 'triage'"
    )
    [_, triage] = tab.download("latency-by-workflow")
    assert float(triage["p95_ms"]) == pytest.approx(p95_ms, rel=0.04)
    assert tab.rows("latency-by-workflow")[1]["p95_ms"] == duration(float(triage["p95_ms"]))
    kept = cluster.value("SELECT avg((NOT breached)::int) FROM finance.task_latency")
    assert is_shown_as(tab.figure("attainment"), kept)
    [breach] = tab.rows("breaches")
    assert [breach[key] for key in ("step", "tier", "hop", "tasks")] == [
        *("draft", "frontier", "eu > us", "2")
    ]
    first_token_ms = cluster.value(
        "SELECT max(first_token_ms) FROM finance.call_latency "
        "WHERE step = 'draft' AND tier = 'frontier'"
    )
    call = table(cluster.http, "/latency", "calls", feature=HOSTILE)[1]
    assert float(call["first_token_p95_ms"]) == pytest.approx(float(first_token_ms), rel=0.04)


def test_a_tenants_key_sees_its_own_figures_and_no_policy(cluster):
    with client_of(cluster, "engineer", HOSTILE) as http:
        for path, table_id in (("/routing", "routing-by-step"), ("/latency", "calls")):
            assert {row["workflow"] for row in table(http, path, table_id)} == {"reply"}
            assert http.get(path, params={"tenant": "acme"}).status_code == 403
        page = http.get("/latency").text
        assert "tier-queues" not in page
        assert "triage" not in page
        assert HOSTILE not in page
        closed = (*PAGES[2:], "/policies/roll-back", "/policies/any")
        assert {http.get(path).status_code for path in closed} == {403}
    with client_of(cluster, "finance") as http:
        assert {http.get(path).status_code for path in PAGES} == {403}


def test_a_floor_and_its_curve_are_what_the_commands_say(cluster, database, open_tab):
    eventually(lambda: cluster.sql("SELECT FROM tierline.trials"))
    database.call("raise_quality_alert", cause="drift", message=HOSTILE, details="{}")
    cluster.http.get("/curve")
    tab = open_tab("engineer")
    tab.go("/floors")
    labels = cluster.value("SELECT count(*) FROM tierline.outcome_records WHERE label IS NOT NULL")
    assert tab.figure("labels") == str(labels)
    [floor] = tab.rows("floors")
    assert (floor["step"], floor["rule"], floor["floor"]) == ("classify", "1", "min_accuracy 0.7")
    threshold = cluster.value("SELECT threshold FROM tierline.trials ORDER BY id")
    assert f"{threshold:.3g}" in [trial["threshold"] for trial in tab.rows("trials-1")]
    assert tab.rows("alerts")[0]["message"] == HOSTILE

    tuned = json.loads(cluster.cli("policy", "tune", "--min-accuracy=0.7", "--json").stdout)
    eventually(lambda: "As of" in cluster.http.get("/curve").text)
    tab.follow("Cost and quality")
    [step] = tuned["steps"]
    [today] = [point for point in step["curve"] if point["is_todays"]]
    drawn = tab.drawn("curve-1")
    [mark] = [points for name, points in drawn.items() if name.startswith("Today's policy")]
    assert mark == {"x": [float(today["cost_per_resolved_usd"])], "y": [today["quality"]]}
    assert len(tab.rows("curve-1")) == len(step["curve"]) > 3
    assert tuned["message"] in tab.text()

    assert "write 90% as 0.9" in cluster.http.get("/curve?level=90").text
    assert "not an amount" in cluster.http.get("/curve?rework_usd=nan").text
    assert "Working out" in cluster.http.get("/curve?workflow=none").text
    eventually(lambda: "widen the selection" in cluster.http.get("/curve?workflow=none").text)


def test_a_canary_is_compared_and_rolled_back_once(cluster, database, open_tab):
    first, second = current_version(database), policy("second", "frontier")
    apply_policy(database, second, None, HOSTILE)
    timing = {"deadline_s": 300, "wait_s": 3600, "tolerances": Tolerances()}
    start_canary(database, policy("third", "cheap", "frontier"), 0.5, note=HOSTILE, **timing)
    for number in range(8):
        cluster.run("reply", {"score": 0.9, "cheap": "a"}, key=f"k{number}")
    tab = open_tab("engineer")
    tab.go("/policies")
    costs = cluster.sql("""
        SELECT policy_version, sum(cost_usd) / count(*) FILTER (WHERE outcome = 'resolved') AS usd,
               count(*) FROM finance.tasks GROUP BY 1""")
    versions = {row["version"]: row for row in tab.rows("versions")}
    assert len(versions) == len(costs) == 3
    for cost in costs:
        assert is_shown_as(versions[cost["policy_version"]]["cost_per_resolved_usd"], cost["usd"])
        assert versions[cost["policy_version"]]["tasks"] == str(cost["count"])
    assert tab.rows("canary")[0]["baseline"] == versions[second.version]["tasks"]
    assert "Too early to say" in tab.text()
    assert HOSTILE in tab.text()

    stale = confirmation(cluster.http, to=first)
    tab.page.get_by_role("button", name="Roll back canary 1").click()
    tab.page.get_by_label("Why").fill(HOSTILE)
    assert cluster.value("SELECT state FROM tierline.canaries") == "running"
    tab.page.get_by_role("button", name="Roll back", exact=True).click()
    tab.page.get_by_text("Rolled back.").wait_for()
    because = cluster.value("SELECT ended_because FROM tierline.canaries WHERE state = 'stopped'")
    assert re.fullmatch(
        rf"by the key 'engineer-\w+', in the dashboard: {re.escape(HOSTILE)}", because
    )
    assert because in tab.rows("history")[0]["note"]
    assert cluster.http.post("/policies", data=stale).status_code == 409
    assert current_version(database) == second.version

    tab.follow(first)
    assert "floor: {min_accuracy: 0.7}" in tab.page.locator("#version pre").inner_text()
    assert "name: second" in tab.page.locator("#diff del").first.inner_text()
    form = confirmation(cluster.http, to=first)
    with ThreadPoolExecutor(4) as clicks:
        answers = clicks.map(lambda _: cluster.http.post("/policies", data=form), range(4))
        assert sorted(answer.status_code for answer in answers) == [303, 409, 409, 409]
    rollbacks = "SELECT version FROM tierline.policy_activations WHERE source = 'rollback'"
    assert cluster.sql(rollbacks) == [{"version": first}]
    assert current_version(database) == first


def test_a_rollback_needs_its_confirmation_and_a_version_that_can_serve(cluster, database):
    before = current_version(database)
    apply_policy(database, gone := policy("gone", "retired"), None, None)
    apply_policy(database, last := policy("last", "cheap"), None, None)
    form = confirmation(cluster.http, to=before)
    for change, status, problem in (
        ({"seen": ""}, 422, "must be confirmed"),
        ({"to": "nothing"}, 404, "no version"),
        ({"to": gone.version}, 422, "add the tier again"),
    ):
        answer = cluster.http.post("/policies", data=form | change)
        assert (answer.status_code, problem in answer.text) == (status, True)
    assert current_version(database) == last.version
    assert cluster.http.get("/policies/nothing").status_code == 404


def test_queues_are_counted_within_the_tenant(cluster):
    cluster.kill("runner")
    cluster.sql("DELETE FROM tierline.runners")
    for tenant in ("acme", "acme", "other"):
        cluster.client.submit("triage", {}, tenant=tenant)
    assert table(cluster.http, "/latency", "task-queues")[0]["queued"] == "3"
    assert "No runner is alive" in cluster.http.get("/latency").text
    with client_of(cluster, "engineer", "other") as http:
        assert table(http, "/latency", "task-queues")[0]["queued"] == "1"
