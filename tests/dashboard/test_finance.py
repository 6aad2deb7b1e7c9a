"""Finance's pages on tasks that really ran, against SQL over single tasks and charges."""

import csv
import io
import json
import re
from contextlib import closing
from decimal import Decimal

import pytest

from tests.support.books import CHEAP_PRICE
from tests.support.browser import is_shown_as, new_key
from tests.support.cluster import Cluster
from tests.support.model_server import Answer, ModelServer, last_text
from tierline.dashboard.pages import SECTIONS
from tierline.db.database import Database
from tierline.ledger.hardware import local_today, post_hardware

HOSTILE = "<img src=x onerror=alert(1)>"
FLOW = """
import json
from tierline import Run, workflow

@workflow()
def support(run: Run, job: dict) -> str:
    reply = run.ask(job["step"], json.dumps(job), check=lambda text: text != "bad")
    if job["resolved"] == "fails":
        raise ValueError("no such order")
    if job["resolved"] is not None:
        run.resolve(job["resolved"], value_usd=job["value_usd"])
    return reply
"""
RULES = [
    {"when": {"step": "think"}, "route": ["frontier"]},
    {"when": {"step": "sort"}, "route": ["gpu"]},
    {"route": ["cheap", "frontier"], "repairs": 0},
]
BUDGETS = [
    {"per": "month", "usd": 4321},
    {"tenant": "acme", "per": "day", "usd": 5},
    {"tenant": "globex", "per": "month", "usd": 0.05},
    {"tenant": "frozen", "per": "month", "usd": 0},
]


def job(step, resolved=True, tokens=1000, value_usd="0.25", is_hard=False):
    return locals()


# By tenant, feature and days ago. Acme moves to the cheap tier, and its quality falls.
JOBS = {
    ("acme", "chat", 14): [job("think", tokens=4000 + 100 * n) for n in range(8)],
    ("acme", "chat", 7): [job("reply", n < 3, tokens=900 + 10 * n) for n in range(8)],
    ("globex", "search", 0): [
        *(job("reply", is_hard=True), job("reply", "fails", 3000, is_hard=True)),
        *(job("reply", None), job("sort")),
    ],
    ("globex", HOSTILE, 0): [job("reply", value_usd="0.01")],
}


def respond(request):
    asked = json.loads(last_text(request))
    text = "bad" if asked["is_hard"] and request["model"] == "small" else "A fine answer."
    return Answer(text, input_tokens=asked["tokens"], output_tokens=100)


@pytest.fixture(scope="module")
def cluster(shared_servers, tmp_path_factory):
    with ModelServer(respond) as server:
        tiers = {
            "cheap": server.tier(model="small", price=CHEAP_PRICE),
            "gpu": server.tier(model="own", price={"usd_per_hour": 36}),
            "frontier": server.tier(model="big"),
        }
        config = {"workflows": ["desk"], "tiers": tiers, "budgets": BUDGETS}
        config["human_usd_per_hour"] = 30
        folder = tmp_path_factory.mktemp("project")
        with Cluster(shared_servers, folder, config, RULES, {"desk.py": FLOW}) as cluster:
            run_jobs(cluster)
            yield cluster


def run_jobs(cluster):
    tasks = [
        (cluster.client.submit("support", each, tenant=tenant, feature=feature), days_ago)
        for (tenant, feature, days_ago), jobs in JOBS.items()
        for each in jobs
    ]
    for task, days_ago in tasks:
        task.wait(timeout=60)
        earlier = "submitted_at - make_interval(days => %s)"
        cluster.sql(
            f"UPDATE tierline.tasks SET submitted_at = {earlier} WHERE id = %s", days_ago, task.id
        )
    correction = {"task_id": str(tasks[-1][0].id), "event": "corrected", "human_minutes": 3}
    assert cluster.http.post("/v1/outcomes", json=correction).is_success
    with closing(Database(cluster.database_url)) as database:
        post_hardware(database, local_today(database))


def charged(cluster, condition="true", *parameters):
    query = f"SELECT sum(cost_usd) FROM finance.charges WHERE {condition}"
    return cluster.value(query, *parameters)


def by(key, rows):
    return {row[key]: row for row in rows}


def download(cluster, url, **options):
    response = cluster.http.get(url, **options)
    assert response.status_code == 200, response.text
    return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))


def tables_on(page):
    return re.findall(r'download=([\w-]+)"', page.text)


def test_finance_follows_a_cost_to_its_cause(cluster, open_tab):
    tab = open_tab("finance")
    tab.go("/")
    resolved = cluster.value("SELECT count(*) FROM finance.tasks WHERE outcome = 'resolved'")
    direct_usd, all_usd = charged(cluster, "task_id IS NOT NULL"), charged(cluster)
    assert all_usd > direct_usd
    assert is_shown_as(tab.figure("cost_per_resolved_usd"), direct_usd / resolved)
    assert is_shown_as(tab.figure("loaded_cost_per_resolved_usd"), all_usd / resolved)
    assert (tab.figure("resolved"), tab.figure("pending")) == (str(resolved), "1")
    assert "Tasks with no outcome yet: 1" in tab.text()
    days = cluster.sql(
        """
        SELECT (submitted_at AT TIME ZONE 'UTC')::date::text AS day,
               sum(cost_usd) / count(*) FILTER (WHERE outcome = 'resolved') AS usd
        FROM finance.tasks GROUP BY 1 ORDER BY 1
        """
    )
    assert tab.drawn("cost-over-time")["Direct"] == {
        "x": [day["day"] for day in days],
        "y": pytest.approx([float(day["usd"]) for day in days]),
    }
    first_day = tab.download("cost-over-time")[0]
    reach = tab.page.locator("#cost-over-time .chart").evaluate("c => c.data[0].error_y.array[0]")
    assert float(days[0]["usd"]) + reach == pytest.approx(
        float(first_day["cost_per_resolved_high_usd"])
    )
    assert HOSTILE in by("feature", tab.rows("cost-by-feature"))

    tab.follow("globex")
    tab.follow("Spend")
    assert tab.page.url.endswith("/spend?tenant=globex")
    assert is_shown_as(tab.figure("cost_usd"), charged(cluster, "tenant = 'globex'"))
    # Two rejected answers of 1,000 and 3,000 tokens, and the frontier's for the task that failed.
    assert is_shown_as(tab.figure("rejected_cost_usd"), "0.00048")
    assert is_shown_as(tab.figure("wasted_cost_usd"), "0.00728")
    tab.page.get_by_label("Split by").select_option("feature")
    with tab.page.expect_navigation():
        tab.page.get_by_role("button", name="Apply").click()
    tab.wait_for_charts()
    assert HOSTILE in tab.page.locator("#spend-over-time .legend").text_content()
    features = by("feature", tab.rows("spend"))
    assert set(features) == {"search", HOSTILE}
    for feature, row in features.items():
        assert is_shown_as(row["cost_usd"], charged(cluster, "feature = %s", feature))

    tab.follow("Rework")
    assert (tab.figure("rework_rate"), tab.figure("rework_cost_usd")) == ("20.0%", "$1.50")
    worst = tab.rows("causes")[0]
    assert (worst["step"], worst["tier"], worst["rework_cost_usd"]) == ("reply", "cheap", "$1.50")
    assert "The cheap tier loses money on step 'reply'" in tab.text()

    tab.follow("Margin")
    features = by("feature", tab.rows("margin-by-feature"))
    for feature, value_usd in {"search": "0.5", HOSTILE: "0.01"}.items():
        margin_usd = Decimal(value_usd) - charged(cluster, "feature = %s", feature)
        assert is_shown_as(features[feature]["margin_usd"], margin_usd)
    assert tab.page.locator("main img").count() == 0


def test_budgets_and_the_review_say_what_needs_attention(cluster, open_tab):
    tab = open_tab("finance", viewport={"width": 390, "height": 800})
    tab.go("/budgets")
    caps = by("scope", tab.rows("budgets"))
    assert next(iter(caps)) == "Tenant frozen"
    assert caps["Tenant frozen"]["status"] == "Used up"
    assert caps["Tenant acme (a daily cap)"]["status"] == "Within budget"
    assert is_shown_as(caps["Everything"]["actual_usd"], charged(cluster, "kind = 'model'"))
    spent_usd = charged(cluster, "kind = 'model' AND tenant = 'globex'")
    days_left = cluster.value(
        """
        SELECT extract(epoch FROM date_trunc('month', now) + interval '1 month' - now) / 86400
        FROM (SELECT now() AT TIME ZONE 'UTC' AS now) utc
        """
    )
    forecast_usd, globex = spent_usd * (1 + days_left), caps["Tenant globex"]
    assert float(globex["forecast_usd"][1:]) == pytest.approx(float(forecast_usd), rel=0.01)
    assert globex["status"] == ("Will run out" if forecast_usd > 0.05 else "Within budget")
    assert not tab.overflows()

    tab.go("/review")
    assert tab.drawn("curve-quality")["Quality"]["y"] == [1, 3 / 8, 2 / 4]
    utilisation = cluster.value(
        "SELECT sum(busy_hours) / sum(instance_hours) FROM finance.utilisation"
    )
    drawn = tab.drawn("curve-utilisation")["Utilisation"]["y"]
    assert drawn == [None, None, pytest.approx(float(utilisation))]
    assert [row["verdict"] for row in tab.rows("review")][1] == "cost fell with quality"
    assert "but quality fell too, from 100.0% to 37.5%" in tab.text()
    assert not tab.overflows()
    ticks = "days => dateTicks({x: {form: 'date'}, series: [{points: days.map(day => [day])}]})"
    assert tab.page.evaluate(ticks, ["2026-12-27", "2026-12-28", "2026-12-29"])["tickvals"]
    assert tab.page.evaluate(ticks, ["2026-11-15", "2026-12-28", "2026-12-29"]) == {}


def test_downloads_are_the_commands_own_figures(cluster):
    def ordered(rows):
        return sorted(rows, key=str)

    for url, flags in {
        "/spend?download=savings": "--of savings --by workflow,step,tier",
        "/review?download=review&tenant=acme": "--review --by week --tenant acme",
    }.items():
        printed = cluster.cli("report", "--format", "csv", *flags.split()).stdout
        assert ordered(download(cluster, url)) == ordered(csv.DictReader(io.StringIO(printed)))
    for table in ("chargeback", "chargeback-by-payer", "chargeback-by-kind"):
        lines = download(cluster, f"/chargeback?download={table}")
        assert sum(Decimal(line["cost_usd"]) for line in lines) == charged(cluster)


@pytest.mark.parametrize("page", SECTIONS["Finance"], ids=lambda page: page.path)
def test_a_tenants_key_sees_and_downloads_only_its_own(cluster, page):
    own = {"headers": {"Authorization": f"Bearer {new_key(cluster, 'finance', 'acme')}"}}
    shown = cluster.http.get(page.path, **own)
    assert shown.status_code == 200
    assert len(tables_on(shown)) == shown.text.count("<table>") > 0
    files = [download(cluster, f"{page.path}?download={name}", **own) for name in tables_on(shown)]
    for others in ("globex", "frozen", "onerror", "gpu", "4,321", "4321", "Utilisation"):
        assert others not in shown.text + str(files)
    assert not any(row.get("utilisation") for rows in files for row in rows)
    assert cluster.http.get(f"{page.path}?tenant=globex", **own).status_code == 403
    assert cluster.http.get(f"{page.path}?download=machines", **own).status_code == 404


@pytest.mark.parametrize("page", SECTIONS["Finance"], ids=lambda page: page.path)
def test_a_page_with_nothing_to_show_says_what_to_do(cluster, page):
    shown = cluster.http.get(page.path, params={"tenant": "<script>nobody"})
    assert shown.status_code == 200
    assert "clearing the filters" in shown.text
    assert "<code>tierline " in shown.text
    assert "<script>nobody" not in shown.text
    assert cluster.http.get(page.path, params={"since": "last week"}).status_code == 422


def test_a_long_history_is_cut_only_with_a_word_and_until_a_date_is_set(cluster):
    def tasks_in(query):
        return sum(
            int(day["tasks"]) for day in download(cluster, f"/cost?download=outcomes&{query}")
        )

    move = """
        UPDATE tierline.tasks SET submitted_at = submitted_at + make_interval(days => %s)
        WHERE feature = %s
    """
    cluster.sql(move, -60, HOSTILE)
    try:
        assert "set From to see more" in cluster.http.get("/cost").text
        assert "set From to see more" not in cluster.http.get("/cost?tenant=acme").text
        assert [tasks_in(""), tasks_in("since=2000-01-01")] == [20, 21]
    finally:
        cluster.sql(move, 60, HOSTILE)


def test_a_bills_difference_with_no_tenant_is_no_feature_and_no_row_of_zeros(cluster):
    cluster.sql(
        "INSERT INTO tierline.charges (kind, basis, cost_usd, incurred_at) "
        "VALUES ('correction', 'reported', 5, now())"
    )
    features = by("feature", download(cluster, "/cost?download=cost-by-feature"))
    assert set(features) == {"chat", "search", HOSTILE}
    assert "Of 3<" in cluster.http.get("/margin").text
