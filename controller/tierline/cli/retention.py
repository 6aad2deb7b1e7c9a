"""`tierline erase` and `tierline retention`."""

from datetime import timedelta

import click
from rich.filesize import decimal

from tierline.base.errors import InvalidRequest
from tierline.base.terminal import harmless
from tierline.cli.display import print_json, print_result, say
from tierline.cli.options import json_option
from tierline.config import environment
from tierline.db.broker import Broker
from tierline.db.migrate import open_database
from tierline.project.configs import is_deployed
from tierline.project.project import Project
from tierline.reports.figures import at_most, counted
from tierline.retention import erasure, expiry
from tierline.tasks.reading import parse_task_id

_MOST_LISTED = 20
_UNITS_S = {"d": 86400, "h": 3600, "m": 60}


@click.command()
@click.option("--task", "task_id", metavar="ID", help="The task with this id.")
@click.option("--key", help="The task with this key.")
@click.option("--tenant", help="All of this tenant's tasks or, with --key, whose key it is.")
@click.option("--cancel", is_flag=True, help="Cancel unfinished tasks, and erase them too.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@json_option
def erase(
    task_id: str | None, key: str | None, tenant: str | None, cancel: bool, yes: bool, as_json: bool
) -> None:
    """Erase inputs, prompts, answers and outputs for good. Costs and outcomes stay."""
    # An unset variable in `--key "$KEY" --tenant acme` must not erase the whole tenant.
    if "" in (task_id, key, tenant):
        raise InvalidRequest("--task, --key or --tenant is empty; give it a value")
    if bool(task_id) == bool(key or tenant):
        raise InvalidRequest("say what to erase: --task ID, or --key KEY, or --tenant NAME")
    database = open_database()
    if task_id:
        scope = erasure.task_scope(database, parse_task_id(task_id))
    elif key:
        scope = erasure.key_scope(database, key, tenant)
    else:
        scope = erasure.tenant_scope(database, tenant or "")
    found = erasure.measure(database, scope)
    if found["unfinished"] and scope.task_id and not cancel:
        raise erasure.still_needs_journal(scope.task_id)
    cancelled = found["unfinished"] if cancel else 0
    others = found["refused_messages"], found["imported_examples"]
    amount = (found["tasks"] + cancelled, cancelled, *others)
    if (any(amount) or found["unfinished"]) and not yes:
        what = harmless(f"{_amount(*amount)} of tenant {scope.tenant}")
        click.confirm(f"Erase the content of {what}? It cannot be undone.", abort=True, err=True)
    done = erasure.erase(database, scope, cancel=cancel)
    erasure.erase_copies(
        database, scope, lambda: Broker(environment.setting(environment.BROKER_URL))
    )
    amount = (done.tasks, done.cancelled, done.refused_messages, done.imported_examples)
    said = f"Erased the content of {_amount(*amount)}." if any(amount) else "Nothing erased."
    print_result(vars(done), said, as_json)
    if done.unfinished:
        left = counted(len(done.unfinished), "unfinished task")
        click.echo(f"Left {left}; erase again later, or with --cancel:", err=True)
        ids = [f"  {task}" for task in done.unfinished]
        say("\n".join(at_most(_MOST_LISTED, ids, "  ... (--json lists them all)")), err=True)
        raise SystemExit(1)


@click.group()
def retention() -> None:
    """Expire content and spans, as the config's `retention` says."""


@retention.command()
@click.option(
    "--compact",
    is_flag=True,
    help="Give the space back to the disk. Tasks and reports wait while each table is copied.",
)
@json_option
def run(compact: bool, as_json: bool) -> None:
    """Expire what is due, and free its space. Runners do the same in the background."""
    project, database = Project(), open_database()
    if is_deployed(database, project):
        expiry.adopt_retention(database, project.config.retention)
    kept_for = expiry.retention_in_force(database)
    if kept_for != project.config.retention.lengths():
        click.echo("This is not the config that runners read, so theirs is followed.", err=True)
    before_bytes = expiry.size_bytes(database)
    expired = expiry.expire(database)
    (expiry.compact if compact else expiry.vacuum)(database)
    if compact:
        erasure.compact_redis(lambda: Broker(environment.setting(environment.BROKER_URL)))
    after_bytes = expiry.size_bytes(database)
    if as_json:
        counts = {name: expired[name] for name in (*expiry.PARTS, "strays")}
        sizes = {"before_bytes": before_bytes, "after_bytes": after_bytes}
        return print_json({"expired": counts} | sizes)
    for part, length in kept_for.items():
        gone = "" if length is None else f"; expired for {counted(expired[part], 'task')}"
        click.echo(f"{part:<9}{_kept(length)}{gone}")
    if expired["strays"]:
        click.echo(f"Also expired: {counted(expired['strays'], 'row')} of no task.")
    rest = "" if compact else " New tasks reuse the free space; --compact returns it to the disk."
    return click.echo(f"The tables took {decimal(before_bytes)}, now {decimal(after_bytes)}.{rest}")


def _kept(length: timedelta | None) -> str:
    if not length:
        return "kept for ever" if length is None else "kept until the task's end"
    seconds = length.total_seconds()
    unit = next((unit for unit, unit_s in _UNITS_S.items() if seconds % unit_s == 0), "s")
    return f"kept for {seconds / _UNITS_S.get(unit, 1):.10g}{unit}"


def _amount(tasks: int, cancelled: int, refused_messages: int, imported_examples: int) -> str:
    words = counted(tasks, "task") + (f" (cancelling {cancelled:,})" if cancelled else "")
    others = {"refused message": refused_messages, "imported example": imported_examples}
    return words + "".join(f" and {counted(n, noun)}" for noun, n in others.items() if n)
