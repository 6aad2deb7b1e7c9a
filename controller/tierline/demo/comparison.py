"""The demo's side-by-side report."""

from typing import Any

import click

from tierline.base.json_output import LATENCY_PARTS
from tierline.base.terminal import harmless, print_table
from tierline.db.database import Database
from tierline.reports.figures import duration, percent, usd
from tierline.reports.kinds import COST
from tierline.reports.report import build_report
from tierline.reports.selection import Selection

_CALLS = """
    SELECT policy_version, tier, count(*) AS calls
    FROM finance.charges c JOIN finance.tasks t USING (task_id)
    WHERE t.tenant = :tenant AND kind IN ('model', 'hardware') GROUP BY 1, 2
"""
_UNSERVED = """
    SELECT error ->> 'message' AS message
    FROM tierline.steps JOIN finance.tasks USING (task_id)
    WHERE tenant = :tenant AND error ->> 'type' <> 'AnswerRejected' ORDER BY started_at
"""


def print_comparison(database: Database, tenant: str, versions: list[str]) -> None:
    report = build_report(database, COST, Selection(["policy_version"], only={"tenant": tenant}))
    costs = {row["policy_version"]: row for row in report["rows"]}
    times = {row["policy_version"]: row for row in report["latency"]["rows"]}
    calls = {
        (row["policy_version"], row["tier"]): row["calls"]
        for row in database.rows(_CALLS, tenant=tenant)
    }

    def column(version: str) -> dict[str, Any]:
        cost, time = costs[version], times[version]
        return {
            "tasks": cost["tasks"],
            "resolved": cost["resolved"],
            "calls to local": calls.get((version, "local"), 0),
            "calls to frontier": calls.get((version, "frontier"), 0),
            "escalation rate": percent(cost["escalation_rate"]),
            "rework rate": percent(cost["rework_rate"]),
            "cost": usd(cost["cost_usd"]),
            "COST PER RESOLVED TASK": usd(cost["cost_per_resolved_usd"]),
            "mean time of a task": duration(time["total_ms"]),
            **{f"  {p}": duration(time[f"{p}_ms"]) for p in LATENCY_PARTS if p != "waiting"},
            "mean hops": f"{time['hops']:.1f}",
        }

    columns = [column(version) for version in versions]
    click.echo()
    print_table(
        ["", *(f">{version.partition('@')[0]}" for version in versions)],
        [(label, *(column[label] for column in columns)) for label in columns[0]],
    )
    click.echo()
    for warning in report["warnings"]:
        click.echo(warning)
    # The workflow catches these, so a spent cap or a refused key would look like a poor model.
    if unserved := database.rows(_UNSERVED, tenant=tenant):
        first = harmless(unserved[0]["message"])
        click.echo(f"Steps that could not be served: {len(unserved)}. The first: {first}")
