"""`tierline policy canary`."""

import math
from dataclasses import asdict

import click

from tierline.base.errors import InvalidRequest, NotFound, suggest
from tierline.canary.canaries import (
    promote_canary,
    read_canary,
    running_id,
    set_share,
    start_canary,
    stop_canary,
)
from tierline.canary.text import comparison_table, conclusions, heading, new_floor_warnings
from tierline.cli.display import print_json, print_paragraph, print_rows, say
from tierline.cli.options import json_option
from tierline.cli.policy.check import checked
from tierline.cli.reading import read_seconds
from tierline.db.database import Database
from tierline.db.migrate import open_database
from tierline.project.policy_sources import PolicySources
from tierline.reports.figures import read_share
from tierline_policies.canary.verdict import Tolerances

_SHORTEST_WAIT_S = 3600

_note_option = click.option("--note", metavar="TEXT", help="Why; kept with the canary.")


@click.group()
def canary() -> None:
    """Try a policy on a share of tasks. It rolls back by itself if it does worse."""


@canary.command()
@click.argument("file")
@click.option("--share", default="10%", show_default=True, metavar="PART", help="Of new tasks.")
@click.option(
    "--deadline",
    default="5m",
    show_default=True,
    metavar="TIME",
    help="The age at which a task is first read. One still at work then is stuck.",
)
@click.option(
    "--wait",
    metavar="TIME",
    help="The age at which its outcome and full cost are read.  "
    "[default: 1h, or the longest resolved_after plus the deadline]",
)
@click.option(
    "--tolerance",
    "tolerances",
    multiple=True,
    metavar="MEASURE=PART",
    help="How much worse it may be, or `off`.  "
    "[default: resolution=2%, failure=2%, rework=2%, cost=10%, latency=25%]",
)
@click.option("--force", is_flag=True, help="Start it despite what the check finds.")
@_note_option
@json_option
def start(
    file: str,
    share: str,
    deadline: str,
    wait: str | None,
    tolerances: tuple[str, ...],
    force: bool,
    note: str | None,
    as_json: bool,
) -> None:
    """Check a policy and give it a share of new tasks."""
    part, allowed = _share(share), _tolerances(tolerances)
    deadline_s = _seconds("--deadline", deadline)
    sources = PolicySources()
    candidate = checked(sources, file, "the canary was not started", force=force)
    if wait is None:
        silence_s = max((flow.resolved_after_s or 0 for flow in sources.project.catalog), default=0)
        wait_s = max(_SHORTEST_WAIT_S, silence_s + deadline_s)
    else:
        wait_s = _seconds("--wait", wait)
    start_canary(
        sources.database,
        candidate,
        part,
        deadline_s=deadline_s,
        wait_s=wait_s,
        tolerances=allowed,
        file=sources.configs_policy(),
        note=note,
    )
    for warning in new_floor_warnings(sources.database, candidate):
        say(warning, err=True)
    _show(sources.database, None, as_json)


@canary.command()
@click.argument("number", type=click.IntRange(min=1), required=False)
@json_option
def status(number: int | None, as_json: bool) -> None:
    """Compare the latest canary, or an earlier one, with its baseline."""
    _show(open_database(), number, as_json, in_full=True)


@canary.command("share")
@click.argument("part")
@json_option
def change_share(part: str, as_json: bool) -> None:
    """Give the canary another share of new tasks. The evidence so far is kept."""
    share = _share(part)
    database = open_database()
    set_share(database, canary_id := running_id(database), share)
    _show(database, canary_id, as_json)


@canary.command()
@click.option("--force", is_flag=True, help="Promote it though it is too early to say.")
@_note_option
@json_option
def promote(force: bool, note: str | None, as_json: bool) -> None:
    """Put the canary's policy into force for every new task."""
    sources = PolicySources()
    running = read_canary(sources.database, running_id(sources.database))
    assert running is not None
    if running.comparison.verdict != "no_worse" and not force:
        raise InvalidRequest(
            f"canary {running.id} has not yet been shown to be no worse; "
            "watch `tierline policy canary status`, or add --force"
        )
    sources.runnable(running.version)
    promote_canary(sources.database, running.id, sources.configs_policy(), note)
    _show(sources.database, running.id, as_json)


@canary.command()
@_note_option
@json_option
def stop(note: str | None, as_json: bool) -> None:
    """End the canary. Its tasks that have not begun go to the policy in force."""
    database = open_database()
    canary_id = running_id(database)
    stop_canary(database, canary_id, note)
    _show(database, canary_id, as_json)


def _show(database: Database, number: int | None, as_json: bool, in_full: bool = False) -> None:
    found = read_canary(database, number)
    if found is None and number:
        raise NotFound(f"there is no canary {number}; `tierline policy history` lists them")
    if as_json:
        print_json(found and asdict(found))
    elif found is None:
        click.echo("No canary has run yet. Start one with `tierline policy canary start FILE`.")
    else:
        say("\n".join(heading(found)))
        if in_full:
            table = comparison_table(found)
            print_rows(table.rows, table.columns, title="Beside its baseline")
            print_paragraph(conclusions(found))


def _share(written: str) -> float:
    if not 0.001 <= (share := read_share(written)) <= 0.99:
        raise InvalidRequest(f"{written!r} is not a share from 0.1% to 99%; write it as 10% or 0.1")
    return share


def _seconds(option: str, written: str) -> float:
    if (seconds := read_seconds(option, written)) < 1:
        raise InvalidRequest(f"{option}: {written!r} gives a task no time; allow at least 1s")
    return seconds


def _tolerances(written: tuple[str, ...]) -> Tolerances:
    given: dict[str, float | None] = {}
    for item in written:
        name, _, amount = item.partition("=")
        if name not in Tolerances.model_fields:
            fix = suggest(name, Tolerances.model_fields)
            raise InvalidRequest(f"--tolerance: unknown measure {name!r}; {fix}")
        # A bare 5 is more likely a slip for 5% than a wish for 500%.
        limit = math.inf if name in ("cost", "latency") and amount.endswith("%") else 1
        if amount != "off" and not 0 <= read_share(amount) < limit:
            raise InvalidRequest(
                f"--tolerance: {amount!r} is no tolerance for {name}; "
                f"write {name}=5%, {name}=0.05 or {name}=off"
            )
        given[name] = None if amount == "off" else read_share(amount)
    return Tolerances(**given)
