"""`tierline budget`."""

from decimal import Decimal
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.display import print_listing, print_rows, say
from tierline.cli.options import json_option
from tierline.db.migrate import open_database
from tierline.ledger import doubts
from tierline.ledger.budgets import list_caps, note_configs_caps, publish_caps
from tierline.project.configs import is_deployed, note_applied
from tierline.project.project import Project
from tierline.reports.columns import Column, Columns
from tierline.reports.figures import usd
from tierline.tasks.reading import TaskFilter, list_tasks

_MOST_SHOWN = 50
_CAP_COLUMNS: Columns = (
    *(Column(name, blank="all") for name in ("tenant", "feature", "workflow")),
    Column("per", text=lambda cap: cap["per"] + " (overflow)" * cap["overflow"]),
    Column("usd", "Cap", "usd"),
    Column("spent_usd", text=lambda cap: "~" * (cap["estimated_usd"] > 0) + usd(cap["spent_usd"])),
    *("doubtful_usd", Column("remaining_usd", "Left"), "held_usd"),
)
_CALL_COLUMNS = (
    *(Column("incurred_at", "When"), Column("task_id", "Task", "code"), "tenant", "step", "tier"),
    Column("cost_usd", "Estimate"),
    Column("doubtful_usd", text=lambda c: usd(max(c["capped_usd"] - c["cost_usd"], Decimal(0)))),
    Column("answered", text=lambda call: "no" if call["is_unheard"] else "yes"),
    Column("doubt", "Why"),
)


@click.group()
def budget() -> None:
    """See the caps in force, change them with no restart, or release doubtful money."""


@budget.command("list")
@json_option
def list_budgets(as_json: bool) -> None:
    """Each cap, with what is spent, in doubt, left and held in this period."""
    caps = list_caps(open_database())
    when_empty = "No cap is in force. Add `budgets` to the config; `tierline budget apply` it."
    print_listing(caps, _CAP_COLUMNS, when_empty, as_json)
    if not as_json and any(cap["estimated_usd"] or cap["doubtful_usd"] for cap in caps):
        click.echo(
            "\n~ includes estimates, and doubtful is what those calls may have cost beyond "
            "them. `tierline budget release --dry-run` lists the calls."
        )


@budget.command()
@click.option("--tenant")
@click.option("--feature")
@click.option("--workflow")
@click.option("--tier")
@click.option("--task", "task_id", type=click.UUID, metavar="ID")
@click.option("--since", type=click.DateTime(["%Y-%m-%d"]), metavar="DAY")
@click.option("--until", type=click.DateTime(["%Y-%m-%d"]), metavar="DAY", help="Inclusive.")
@click.option("--all", "is_for_all", is_flag=True, help="Every call in doubt.")
@click.option(
    "--unbilled",
    is_flag=True,
    help="Also take back the estimates of calls that gave no answer: they were never billed.",
)
@click.option("--note", help="Why, for `tierline changes`.")
@click.option("--dry-run", is_flag=True, help="List the calls, and release nothing.")
def release(
    is_for_all: bool, unbilled: bool, note: str | None, dry_run: bool, **scope: Any
) -> None:
    """Give back the doubtful money that caps keep for calls of unknown cost.

    A call that timed out, broke or gave no usage counts at its worst case. Once released, it
    counts at its estimate.
    """
    if not (is_for_all or dry_run or any(value is not None for value in scope.values())):
        raise InvalidRequest("say which calls, as with --tenant or --task, or give --all")
    database = open_database()
    calls = doubts.find_releasable(database, **scope)
    if not calls:
        return click.echo("No such call is in doubt, so there is nothing to release.")
    if dry_run:
        print_rows(calls[-_MOST_SHOWN:], _CALL_COLUMNS)
        if len(calls) > _MOST_SHOWN:
            click.echo(f"These are the last {_MOST_SHOWN} of {len(calls):,}.")
        return None
    done = doubts.release(database, calls, is_unbilled=unbilled, note=note)
    click.echo(
        f"Calls released: {done.calls:,}. Caps have {usd(done.freed_usd)} back, "
        f"and {usd(done.credited_usd)} is taken off the ledger."
    )
    unheard_usd = sum((call["cost_usd"] for call in calls if call["is_unheard"]), Decimal(0))
    if unheard_usd and not unbilled:
        click.echo(
            f"Calls that gave no answer still count at an estimated {usd(unheard_usd)}. "
            "If they were never billed, run this again with --unbilled."
        )
    return click.echo("`tierline retry --all-failed` goes on with tasks that a cap failed.")


@budget.command()
def apply() -> None:
    """Put the config's `budgets` into force, and wake the tasks that wait for money."""
    project = Project()
    project.check_budgets()
    budgets, database = project.config.budgets, open_database()
    has_changed = publish_caps(database, budgets)
    if is_deployed(database, project):
        note_configs_caps(database, budgets)
        note_applied(database, project, "budgets")
    click.echo("Now in force:" if has_changed else "Already in force:")
    click.echo("\n".join(f"  {cap}" for cap in budgets) or "  no cap")
    for field in ("tenant", "feature"):
        for name in dict.fromkeys(filter(None, (getattr(cap, field) for cap in budgets))):
            if not list_tasks(database, TaskFilter.model_validate({field: name, "limit": 1})):
                say(f"No task has had the {field} '{name}' yet; check its spelling.", err=True)
