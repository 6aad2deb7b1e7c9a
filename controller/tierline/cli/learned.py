"""`tierline learned`."""

from dataclasses import asdict
from pathlib import Path

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.display import print_json, print_result, print_rows, say
from tierline.cli.options import json_option
from tierline.cli.table_files import print_results, table_options
from tierline.db.migrate import open_database
from tierline.learning import labelled, versions
from tierline.learning.stored_steps import import_stored
from tierline.project.policies import current_version
from tierline.project.policy_sources import PolicySources
from tierline.reports.columns import Column, Row
from tierline.tables.sheet import read_sheet
from tierline.tables.table import TableOptions
from tierline.tasks.submissions import DEFAULT_TENANT

_tenant_option = click.option("--tenant", help="Whose model.")
_WORDS = {status: status for status in ("added", "relabelled", "unchanged", "refused")}
_ORIGINS = {
    "name": "names",
    "example": "examples",
    "teacher": "strong answers",
    "label": "labels",
    "seen": "unanswered",
}


def _state(version: Row) -> str:
    if version["state"] == "ready" and version["is_certified"]:
        return "certified, serving" if version["serves_a_floor"] else "certified"
    return str(version["state"])


def _sources(version: Row) -> str:
    return ", ".join(f"{n} {_ORIGINS.get(key, key)}" for key, n in version["taught_by"].items())


_COLUMNS = (
    *(Column("number", "Version"), "trained_at"),
    *(Column("state", text=_state), Column("from", text=_sources)),
)


@click.group()
def learned() -> None:
    """What learned tiers and gates have learned. STEP is a step's name, or WORKFLOW/STEP."""


@learned.command("list")
@click.argument("step", required=False)
@_tenant_option
@json_option
def list_versions(step: str | None, tenant: str | None, as_json: bool) -> None:
    """List each step's versions, newest first."""
    entries = versions.learners(open_database(), step, tenant)
    if as_json:
        shown = [e.learner.model_dump() | asdict(e) for e in entries]
        return print_json([{k: v for k, v in e.items() if k != "learner"} for e in shown])
    if not entries:
        click.echo(
            "Nothing has been learned yet. Route a step to a learned tier, or give it a gate."
        )
    for entry in entries:
        what = "the gate of " if entry.learner.kind == "gate" else ""
        paused = "; training is paused" if entry.is_paused else ""
        say(f"{entry.learner}: {what}{entry.learner.cheap_tier}{paused}")
        if entry.problem:
            say(f"Training is held up: {entry.problem}.")
        if not entry.versions:
            click.echo("It has no version yet: it needs more steps, or more examples.\n")
            continue
        print_rows(entry.versions, _COLUMNS)
        click.echo()
    return None


@learned.command()
@click.argument("step")
@click.argument("version", type=int, required=False)
@_tenant_option
def rollback(step: str, version: int | None, tenant: str | None) -> None:
    """Go back to VERSION, or to the one before, and pause training."""
    database = open_database()
    entry = versions.one_learner(database, step, tenant)
    number = versions.roll_back(database, entry, version)
    say(f"{entry.learner} is back at version {number}.")
    if any(v["is_certified"] for v in entry.versions):
        click.echo("Under a floor, the cheapest certified version up to that one serves, if any.")
    click.echo("Training is paused until `tierline learned resume`.")


@learned.command()
@click.argument("step")
@_tenant_option
def resume(step: str, tenant: str | None) -> None:
    """Train again after a rollback. The versions that were set aside stay so."""
    database = open_database()
    entry = versions.one_learner(database, step, tenant)
    versions.resume(database, entry.learner)
    say(f"{entry.learner} trains again.")


@learned.command("import")
@click.argument("step")
@click.argument("file", type=click.Path(path_type=Path), required=False)
@click.option(
    "--source",
    type=click.Choice(["census", "sample", "complaint"]),
    help="What the file's rows are: every task of a period, a random sample, or any others. "
    "Those last teach, but prove nothing.",
)
@click.option("--tenant", help="Whose rows or tasks.  [default: `default`; without FILE, all]")
@click.option("--rule", type=click.IntRange(1), help="The rule's number, if several can match.")
@click.option(
    "--last",
    type=click.IntRange(1, 10**6),
    default=10_000,
    show_default=True,
    help="Without FILE, how many tasks to read.",
)
@table_options
@json_option
def import_history(
    step: str,
    file: Path | None,
    source: str | None,
    tenant: str | None,
    rule: int | None,
    last: int,
    table: TableOptions,
    as_json: bool,
) -> None:
    """Teach a step, and test its floor, on labelled history.

    FILE is a CSV, xlsx or JSON Lines file with the columns text, and label or strong_answer.
    Without one, the history is the tasks that Tierline has stored, with their labels.
    """
    if bool(file) != bool(source):
        raise InvalidRequest(
            "say how the rows were chosen, with --source census, sample or complaint"
            if file
            else "stored labels have their own source; leave out --source, or name a file"
        )
    sources = PolicySources()
    project, database = sources.project, sources.database
    policy = sources.stored(None).policy if current_version(database) else project.policy
    target = labelled.find_target(project, policy, step, rule)
    if file and source:
        sheet = read_sheet(file, labelled.COLUMNS, table, [("label", "strong_answer")])
        results = labelled.import_file(
            database, project, target, sheet, tenant or DEFAULT_TENANT, source
        )
        print_results(file, results, sheet.notes, _WORDS, dry_run=False, as_json=as_json)
    else:
        counts = import_stored(database, project, policy, target, last, tenant)
        said = "{added} steps added, {known} known, {left_out} not for this rule or its tiers."
        print_result(counts, said.format(**counts), as_json)
    if not as_json:
        click.echo("Runners take them up once the step has run; see `tierline policy status`.")
