"""`tierline policy status`."""

from dataclasses import asdict

import click

from tierline.cli.options import config_option, json_option


@click.command()
@config_option
@click.option("--tenant", help="Only this tenant's floors.")
@json_option
def status(tenant: str | None, as_json: bool) -> None:
    """Show each floor's evidence, and about how many more labels it needs."""
    from tierline.cli.display import harmless
    from tierline.cli.policy_sources import Sources
    from tierline.learning.status import floor_statuses, rule_numbers
    from tierline.learning.status_text import heading, sentences
    from tierline.wire import to_json

    sources = Sources()
    found = sources.stored(None)
    floors = floor_statuses(sources.database, tenant)
    rules, unused = rule_numbers(found.policy, floors)
    if as_json:
        shown = [
            {"rule": rule} | asdict(entry) | {"floor": entry.floor.model_dump(exclude_none=True)}
            for rule, entry in zip(rules, floors, strict=True)
        ]
        whole = {"version": found.version, "floors": shown, "rules_with_no_step": unused}
        click.echo(to_json(whole, indent=2))
        return
    click.echo(
        f"{found.version} is in force." + ("" if unused or floors else " It has no `floor`.")
    )
    for rule, entry in zip(rules, floors, strict=True):
        lines = [heading(entry, rule), *sentences(entry), *entry.notes]
        click.echo("\n" + "\n  ".join(map(harmless, lines)))
    for number in unused:
        click.echo(f"\nRule {number} has a floor, and no step has run under it yet.")
