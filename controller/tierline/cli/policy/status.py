"""`tierline policy status`."""

from dataclasses import asdict

import click

from tierline.cli.display import print_json
from tierline.cli.options import json_option
from tierline.learning.status import floor_statuses, rule_numbers
from tierline.learning.status_text import describe_floors
from tierline.project.policy_sources import PolicySources


@click.command()
@click.option("--tenant", help="Only this tenant's floors.")
@json_option
def status(tenant: str | None, as_json: bool) -> None:
    """Show each floor's evidence, and about how many more labels it needs."""
    sources = PolicySources()
    found = sources.stored(None)
    floors = floor_statuses(sources.database, tenant)
    rules, unused = rule_numbers(found.policy, floors)
    if as_json:
        shown = [
            {"rule": rule} | asdict(entry) | {"floor": entry.floor.model_dump(exclude_none=True)}
            for rule, entry in zip(rules, floors, strict=True)
        ]
        whole = {"version": found.version, "floors": shown, "rules_with_no_step": unused}
        print_json(whole)
        return
    click.echo(describe_floors(found.policy, found.version, floors))
