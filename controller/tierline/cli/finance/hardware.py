"""`tierline hardware`."""

from datetime import date, datetime
from zoneinfo import ZoneInfo

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.finance.report import print_report
from tierline.cli.reading import DAY
from tierline.db.migrate import open_database
from tierline.ledger.hardware import (
    days_at_other_prices,
    local_today,
    post_hardware,
    reprice_days,
    scale_machine,
)
from tierline.project.project import Project
from tierline.reports.kinds import UTILISATION
from tierline.reports.report import build_report
from tierline.reports.selection import Selection


@click.group()
def hardware() -> None:
    """Record and post the time of your own machines."""


@hardware.command()
@click.option(
    "--reprice-since",
    type=DAY,
    metavar="YYYY-MM-DD",
    help="Correct the days from this one on to the prices that are now in force.",
)
def post(reprice_since: date | None) -> None:
    """Post busy and idle time up to now. Runners do it for each day after it ends."""
    database = open_database()
    if reprice_since:
        reprice_days(database, reprice_since)
    posted = post_hardware(database, local_today(database))
    selection = Selection(["day", "machine"], since=min((day for _, day in posted), default=None))
    figures = build_report(database, UTILISATION, selection)
    figures["warnings"] += [
        f"{row['machine']} was posted at another price than the config now gives it. Date the "
        f"change with `from`, or if the old price was wrong, give --reprice-since {row['day']}."
        for row in days_at_other_prices(database)
    ]
    if not figures["rows"]:
        return click.echo("No machine has run. Give a tier a price by the hour, or a `machine`.")
    return print_report(figures, UTILISATION, selection)


@hardware.command()
@click.argument("machine")
@click.argument("instances", type=click.IntRange(0, 10**6))
@click.option("--since", metavar="TIME", help="As 2026-03-31T17:05, if it was not just now.")
def scale(machine: str, instances: int, since: str | None) -> None:
    """Record that a machine now has this many instances. It starts and stops nothing."""
    config = Project().config
    try:
        at = datetime.fromisoformat(since) if since else None
    except ValueError:
        raise InvalidRequest(f"'{since}' is not a time; write it as 2026-03-31T17:05") from None
    if at and not at.tzinfo:
        at = at.replace(tzinfo=ZoneInfo(config.timezone))
    if at and not -1 <= (datetime.now(at.tzinfo) - at).days <= 366:
        raise InvalidRequest(f"{since} is not within the past year; check the date")
    later = scale_machine(open_database(), config, machine, instances, at)
    click.echo(f"{machine} is billed for {instances} instances from {since or 'now'} on.")
    for change in later:
        local = change["since"].astimezone(ZoneInfo(config.timezone))
        click.echo(f"A later record stands: {change['instances']} from {local:%Y-%m-%dT%H:%M:%S}.")
