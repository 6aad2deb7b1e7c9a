"""`tierline policy`."""

from dataclasses import asdict
from typing import Any
from uuid import UUID

import click

from tierline.base.errors import InvalidRequest
from tierline.base.terminal import print_diff
from tierline.cli.display import print_json, print_listing, print_result
from tierline.cli.options import json_option
from tierline.cli.policy.canary import canary
from tierline.cli.policy.check import check, checked
from tierline.cli.policy.replay import replay, tune
from tierline.config.shipped import SHIPPED
from tierline.db.migrate import open_database
from tierline.learning.status import floor_statuses, rule_numbers
from tierline.learning.status_text import describe_floors
from tierline.project import policies
from tierline.project.policy_sources import PolicySources
from tierline.project.policy_text import as_yaml, diff_lines
from tierline.reports.columns import Column
from tierline.reports.decisions import given_case, past_cases
from tierline.tasks.reading import read_task

_note_option = click.option("--note", metavar="TEXT", help="Why; kept in the history.")


@click.group(commands=[check, replay, tune, canary])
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
    kept = " Tasks already submitted keep theirs." * (previous not in (None, new.version))
    change = {"version": new.version, "previous": previous}
    print_result(change, _change(new.version, previous) + kept, as_json)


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
    change = {"version": target.version, "previous": previous}
    said = f"{_change(target.version, previous)} {policies.describe_moves(moved, begun)}"
    print_result(change | {"moved_tasks": moved, "begun_tasks": begun}, said, as_json)


@policy.command()
@json_option
def move_tasks(as_json: bool) -> None:
    """Give the version in force to tasks that began under one that was rolled back.

    Their finished steps stand. A running task changes over when it next waits or is requeued.
    """
    moved = open_database().call("move_tasks", begun_too=True)
    print_result(
        {"moved_tasks": moved}, f"Tasks moved to the version in force: {moved:,}.", as_json
    )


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


@policy.command()
@click.option("--tenant", help="Only this tenant's floors.")
@json_option
def status(tenant: str | None, as_json: bool) -> None:
    """Show each floor's evidence, and about how many more labels it needs."""
    sources = PolicySources()
    found = sources.stored(None)
    floors = floor_statuses(sources.database, tenant)
    rules, unused = rule_numbers(found.policy, floors)
    shown = [
        {"rule": rule} | asdict(entry) | {"floor": entry.floor.model_dump(exclude_none=True)}
        for rule, entry in zip(rules, floors, strict=True)
    ]
    whole = {"version": found.version, "floors": shown, "rules_with_no_step": unused}
    print_result(whole, describe_floors(found.policy, found.version, floors), as_json)


@policy.command()
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--task", metavar="ID", help="Explain this task's model steps, as they were decided.")
@click.option("--step", metavar="PATH", help="Only this step of the task.")
@click.option("--policy", "name", metavar="POLICY", help="Ask this version or file instead.")
@json_option
def explain(
    pairs: tuple[str, ...], task: str | None, step: str | None, name: str | None, as_json: bool
) -> None:
    """Say which rule fires, and why each other rule and tier is passed over.

    Give facts, as in `step=classify input_tokens=900 queue_depth.local=3`, or a past task.
    """
    if task and pairs:
        raise InvalidRequest("a past step has its own facts; give --task or KEY=VALUE, not both")
    if step and not task:
        raise InvalidRequest(f"--step picks a step of a --task; as a fact, write step={step}")
    sources = PolicySources()
    cases = past_cases(sources, task, step, name) if task else [given_case(sources, pairs, name)]
    if task and (gone := read_task(sources.database, UUID(task), with_steps=False)["content_gone"]):
        note = (
            f"the task's content is gone ({gone['why']} on {gone['at'][:10]}), "
            "and with it what was wrong with each answer."
        )
        cases = [case | {"notes": [*case["notes"], note]} for case in cases]
    said = "\n\n".join("\n".join(_lines(case)) for case in cases)
    print_result(cases if task else cases[0], said, as_json)


def _lines(case: dict[str, Any]) -> list[str]:
    subject = f"Step {case['step']}, under" if "step" in case else "Under"
    lines = [f"{subject} {case['version']}:"]
    lines += [f"  not rule {miss['rule']}: {miss['reason']}" for miss in case["earlier_rules"]]
    lines += [f"  {case['reason']}"]
    lines += ["Tiers:" if case["route"] else "Tiers (none is usable, so the step fails):"]
    lines += [f"  {tier}: {part}" for tier, part in case["tiers"].items()]
    if case.get("attempts"):
        lines.append(f"Attempts, under {case['ran_under']}:")
        for attempt in case["attempts"]:
            problem = f" ({attempt['problem']})" if attempt["problem"] else ""
            lines.append(
                f"  {attempt['tier']}, for {attempt['reason']} -> {attempt['state']}{problem}"
            )
    return lines + [f"Note: {note}" for note in case["notes"]]
