"""`tierline policy`."""

from dataclasses import asdict

import click

from tierline.base.errors import InvalidRequest
from tierline.base.json_output import to_json
from tierline.base.terminal import harmless, print_diff, print_table
from tierline.cli.options import config_option, json_option
from tierline.cli.policy.canary import canary
from tierline.cli.policy.explain import explain
from tierline.cli.policy.replay import replay
from tierline.cli.policy.sources import Found, Sources
from tierline.cli.policy.status import status
from tierline.cli.policy.tune import tune
from tierline.config.shipped import SHIPPED
from tierline.db.migrate import open_database
from tierline.project import policies
from tierline.project.policies import apply_policy, current_version
from tierline.project.policy_text import as_yaml, diff_lines

_note_option = click.option("--note", metavar="TEXT", help="Why; kept in the history.")


@click.group(commands=[explain, status, replay, tune, canary])
@config_option
def policy() -> None:
    """Check, apply, explain, replay and tune policies.

    In place of a file, any command takes a shipped policy: default, all-frontier or local-only.
    """


@policy.command()
@click.argument("file", required=False)
@config_option
@json_option
def check(file: str | None, as_json: bool) -> None:
    """Find dead rules, misspelt names, steps with no route and answers that nothing checks.

    FILE is the config's policy unless given. The exit status is 1 if it finds more than notes.
    """
    sources = Sources()
    source = sources.file(file)
    found = sources.problems(source)
    problems = [problem for problem in found if not problem.is_note]
    if as_json:
        notes = [asdict(problem) for problem in found if problem.is_note]
        result = {"version": source.policy.version, "problems": [*map(asdict, problems)]}
        _print_json(result | {"notes": notes} if notes else result)
    else:
        for problem in found:
            click.echo(harmless(problem), err=problem.is_note)
        if not problems:
            click.echo(f"{source.policy.version}: no problems found")
    if problems:
        raise SystemExit(1)


@policy.command()
@click.argument("file", required=False)
@config_option
@click.option("--force", is_flag=True, help="Apply it despite what the check finds.")
@_note_option
@json_option
def apply(file: str | None, force: bool, note: str | None, as_json: bool) -> None:
    """Check a policy and give it to new tasks, with no restart.

    FILE is the config's policy unless given.
    """
    sources = Sources()
    new = sources.checked(file, "the policy was not applied", force=force)
    previous = current_version(sources.database)
    apply_policy(sources.database, new, sources.configs_policy(), note)
    if as_json:
        _print_json({"version": new.version, "previous": previous})
    else:
        kept = " Tasks already submitted keep theirs." * (previous not in (None, new.version))
        click.echo(_change(new.version, previous) + kept)


@policy.command()
@click.argument("version", required=False)
@config_option
@_note_option
@json_option
def rollback(version: str | None, note: str | None, as_json: bool) -> None:
    """Go back to VERSION, or to the one before. Each rollback goes further back.

    Tasks that have not begun go back too.
    """
    sources = Sources()
    if version is None and not (version := policies.rollback_target(sources.database)):
        raise InvalidRequest(
            "there is no earlier version to go back to; name one from `tierline policy history`"
        )
    target = sources.stored(version)
    if sources.has_config():
        sources.project.require_tiers(target.policy, target.version)
    previous = policies.current_version(sources.database)
    moved = policies.roll_back(sources.database, target.version, sources.configs_policy(), note)
    begun = policies.count_begun_on_withdrawn(sources.database)
    if as_json:
        change = {"version": target.version, "previous": previous}
        _print_json(change | {"moved_tasks": moved, "begun_tasks": begun})
    else:
        click.echo(f"{_change(target.version, previous)} {policies.describe_moves(moved, begun)}")


@policy.command()
@config_option
@json_option
def move_tasks(as_json: bool) -> None:
    """Give the version in force to tasks that began under one that was rolled back.

    Their finished steps stand. A running task changes over when it next waits or is requeued.
    """
    moved = open_database().call("move_tasks", begun_too=True)
    if as_json:
        _print_json({"moved_tasks": moved})
    else:
        click.echo(f"Tasks moved to the version in force: {moved:,}.")


@policy.command()
@config_option
@json_option
def history(as_json: bool) -> None:
    """List the changes of policy, newest first."""
    rows = policies.history(Sources().database)
    if as_json:
        _print_json(rows)
    elif not rows:
        click.echo("No policy has been in force yet. Run `tierline policy apply`.")
    else:
        print_table(
            ["since", "version", "by", ">version's tasks", "note"],
            [
                (
                    f"{row['activated_at'].astimezone():%Y-%m-%d %H:%M:%S}",
                    row["version"] + (" (in force)" if row["in_force"] else ""),
                    row["source"],
                    row["tasks"],
                    row["note"],
                )
                for row in rows
            ],
        )


@policy.command()
@click.argument("a", required=False)
@click.argument("b", required=False)
@config_option
@json_option
def diff(a: str | None, b: str | None, as_json: bool) -> None:
    """Compare two versions or files.

    With one, compare the version in force with it; with none, with the config's policy.
    """
    sources = Sources()
    old = sources.any(a if b else None)
    if name := b or a:
        new = sources.any(name)
    else:
        new = Found(sources.project.policy, sources.project.policy.version)
    lines = diff_lines(old.policy, new.policy, old.version, new.version)
    if as_json:
        _print_json({"from": old.version, "to": new.version, "diff": lines})
        return
    print_diff(lines or [f"No difference: both are {old.version}."])


@policy.command()
@click.argument("name", metavar="[NAME|VERSION]", required=False)
@config_option
@json_option
def show(name: str | None, as_json: bool) -> None:
    """Print a shipped policy or a version, to copy. By default, the version in force."""
    sources = Sources()
    found = sources.any(name)
    if as_json:
        _print_json({"version": found.version, "policy": found.policy.body()})
    elif name in SHIPPED:
        click.echo(sources.shipped_text(name), nl=False)
    else:
        click.echo(f"# {found.version}\n{as_yaml(found.policy)}", nl=False)


def _change(version: str, previous: str | None) -> str:
    if version == previous:
        return f"{version} is already in force."
    return f"New tasks get {version}{f', in place of {previous}' if previous else ''}."


def _print_json(value: object) -> None:
    click.echo(to_json(value, indent=2))
