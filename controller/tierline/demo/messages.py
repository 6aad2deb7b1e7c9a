"""What the demo says before and after its run, and its side-by-side report."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from tierline.base.json_output import LATENCY_PARTS
from tierline.base.terminal import harmless, print_table
from tierline.db.database import Database
from tierline.demo.setup import EMBEDDING_MODEL, LOCAL_MODEL, STAND_IN_MODEL, PaidApi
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


def introduction(paid: PaidApi | None) -> str:
    if paid:
        frontier = f"{paid.model} at {paid.base_url},"
        frontier_note = f"a PAID API, capped at {usd(str(paid.cap_usd))} a day"
    else:
        frontier = f"a stand-in: {STAND_IN_MODEL},"
        frontier_note = "behind an OpenAI-compatible server on loopback"
    return (
        "Support tickets go through Celery, Redis and three model tiers into Postgres.\n"
        f"  local     {LOCAL_MODEL} on llama.cpp\n"
        f"  learned   {EMBEDDING_MODEL}, and a classifier trained as it runs\n"
        f"  frontier  {frontier}\n"
        f"            {frontier_note}\n"
    )


def plan(paid: PaidApi | None, stream_limit: int) -> str:
    if not stream_limit:
        return "Two policies are compared. The learned tier's act is left out; --stream runs it.\n"
    cost = "Each of those may be one paid call, under the same cap.\n" if paid else ""
    return (
        "First two policies are compared. Then the learned tier tries to take a step over,\n"
        f"on a stream of up to {stream_limit} more tickets.\n{cost}"
    )


def caveats(paid: PaidApi | None) -> str:
    tiers = (
        "The prices of the local and learned tiers are examples."
        if paid
        else "The frontier tier is a small stand-in, and the prices are examples."
    )
    return (
        f"{tiers}\nThe tickets and their labels are made up. Every figure is measured in this run."
    )


def next_steps(folder: Path, task_id: str, to_unset: list[str], tenant: str | None) -> str:
    """`tenant` is the stream's, if there was one."""
    tierline, where = _program(), shlex.quote(str(folder))
    unset = f"  unset {' '.join(to_unset)}\n" if to_unset else ""
    floor = (
        f"  {tierline} policy apply learned.yaml\n  {tierline} policy status --tenant {tenant}\n"
        if tenant
        else ""
    )
    return (
        "To go on, start the services and the dashboard again, with this run's data:\n"
        f"  {tierline} demo --dir {where} --serve\n"
        "Once they are up, in another terminal:\n"
        f"{unset}"
        f"  cd {where}\n"
        f"  {tierline} show {task_id}\n"
        f"  {tierline} report\n"
        f"""  {tierline} submit support '{{"text": "Where is my order 4417?"}}' --wait\n"""
        f"{floor}"
        "Then stop them, edit tiered.yaml, learned.yaml or support.py there, and compare again:\n"
        f"  {tierline} demo --dir {where}\n"
        "`tierline init` starts a project of your own."
    )


def _program() -> str:
    """How a shell reaches this installation."""
    script = Path(sys.executable).with_name("tierline")
    if not script.exists():
        return shlex.join([sys.executable, "-m", "tierline"])
    on_path = shutil.which("tierline")
    return "tierline" if on_path and script.samefile(on_path) else shlex.quote(str(script))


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
