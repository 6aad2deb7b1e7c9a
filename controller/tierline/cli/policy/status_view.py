"""Floors and their evidence, in a terminal and in JSON."""

from dataclasses import asdict

import click

from tierline.base.json_output import to_json
from tierline.cli.policy.sources import Found
from tierline.db.database import Database
from tierline.learning.status import floor_statuses, rule_numbers
from tierline.learning.status_text import describe_floors


def print_status(database: Database, found: Found, tenant: str | None, *, as_json: bool) -> None:
    """`found` is the policy in force."""
    floors = floor_statuses(database, tenant)
    rules, unused = rule_numbers(found.policy, floors)
    if as_json:
        shown = [
            {"rule": rule} | asdict(entry) | {"floor": entry.floor.model_dump(exclude_none=True)}
            for rule, entry in zip(rules, floors, strict=True)
        ]
        whole = {"version": found.version, "floors": shown, "rules_with_no_step": unused}
        click.echo(to_json(whole, indent=2))
        return
    click.echo(describe_floors(found.policy, found.version, floors))
