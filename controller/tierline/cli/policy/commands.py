"""`tierline policy`."""

import click

from tierline.base.errors import InvalidRequest
from tierline.base.terminal import print_diff
from tierline.cli.display import print_json, print_listing
from tierline.cli.options import json_option
from tierline.cli.policy.canary import canary
from tierline.cli.policy.check import check, checked
from tierline.cli.policy.explain import explain
from tierline.cli.policy.replay import replay
from tierline.cli.policy.status import status
from tierline.cli.policy.tune import tune
from tierline.config.shipped import SHIPPED
from tierline.db.migrate import open_database
from tierline.project import policies
from tierline.project.policy_sources import PolicySources
from tierline.project.policy_text import as_yaml, diff_lines
from tierline.reports.columns import Column

_note_option = click.option("--note", metavar="TEXT", help="Why; kept in the history.")


@click.group(commands=[check, explain, status, replay, tune, canary])
def policy() -> None:
    """Check, apply, explain, replay and tune policies.

    In place of a file, any command takes a shipped policy: default, all-frontier or local-only.
    """


@policy.command()
@click.argument("file", required=False)
@click.option("--force", is_flag=True, help="Apply it despite what the check finds.")
@_note_option
@json_option
def apply(file: str | None, force: bool, note: str | None, as_json: bool) -> None:
    """Check a policy and give it to new tasks, with no restart.

    FILE is the config's policy unless given.
    """
    sources = PolicySources()
    new = checked(sources, file, "the policy was not applied", force=force)
    previous = policies.current_version(sources.database)
    policies.apply_policy(sources.database, new, sources.configs_policy(), note)
    if as_json:
        print_json({"version": new.version, "previous": previous})
    else:
        kept = " Tasks already submitted keep theirs." * (previous not in (None, new.version))
        click.echo(_change(new.version, previous) + kept)


@policy.command()
@click.argument("version", required=False)
@_note_option
@json_option
def rollback(version: str | None, note: str | None, as_json: bool) -> None:
    """Go back to VERSION, or to the one before. Each rollback goes further back.

    Tasks that have not begun go back too.
    """
    sources = PolicySources()
    if version is None and not (version := policies.rollback_target(sources.database)):
        raise InvalidRequest(
            "there is no earlier version to go back to; name one from `tierline policy history`"
        )
    target = sources.runnable(version)
    previous = policies.current_version(sources.database)
    moved = policies.roll_back(sources.database, target.version, sources.configs_policy(), note)
    begun = policies.count_begun_on_withdrawn(sources.database)
    if as_json:
        change = {"version": target.version, "previous": previous}
        print_json(change | {"moved_tasks": moved, "begun_tasks": begun})
    else:
        click.echo(f"{_change(target.version, previous)} {policies.describe_moves(moved, begun)}")


@policy.command()
@json_option
def move_tasks(as_json: bool) -> None:
    """Give the version in force to tasks that began under one that was rolled back.

    Their finished steps stand. A running task changes over when it next waits or is requeued.
    """
    moved = open_database().call("move_tasks", begun_too=True)
    if as_json:
        print_json({"moved_tasks": moved})
    else:
        click.echo(f"Tasks moved to the version in force: {moved:,}.")


@policy.command()
@json_option
def history(as_json: bool) -> None:
    """List the changes of policy, newest first."""
    columns = (
        "activated_at",
        Column("version", text=lambda row: row["version"] + " (in force)" * row["in_force"]),
        *(Column("source", "By"), Column("tasks", "Version's tasks"), Column("note", blank="")),
    )
    when_empty = "No policy has been in force yet. Run `tierline policy apply`."
    print_listing(policies.history(open_database()), columns, when_empty, as_json)


@policy.command()
@click.argument("a", required=False)
@click.argument("b", required=False)
@json_option
def diff(a: str | None, b: str | None, as_json: bool) -> None:
    """Compare two versions or files.

    With one, compare the version in force with it; with none, with the config's policy.
    """
    sources = PolicySources()
    old = sources.any(a if b else None)
    new = sources.any(b or a) if b or a else sources.configured()
    lines = diff_lines(old.policy, new.policy, old.version, new.version)
    if as_json:
        print_json({"from": old.version, "to": new.version, "diff": lines})
        return
    print_diff(lines or [f"No difference: both are {old.version}."])


@policy.command()
@click.argument("name", metavar="[NAME|VERSION]", required=False)
@json_option
def show(name: str | None, as_json: bool) -> None:
    """Print a shipped policy or a version, to copy. By default, the version in force."""
    sources = PolicySources()
    found = sources.any(name)
    if as_json:
        print_json({"version": found.version, "policy": found.policy.body()})
    elif name in SHIPPED:
        click.echo(sources.shipped_text(name), nl=False)
    else:
        click.echo(f"# {found.version}\n{as_yaml(found.policy)}", nl=False)


def _change(version: str, previous: str | None) -> str:
    if version == previous:
        return f"{version} is already in force."
    return f"New tasks get {version}{f', in place of {previous}' if previous else ''}."
