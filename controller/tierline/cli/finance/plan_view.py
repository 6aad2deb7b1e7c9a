"""A plan in a terminal."""

from typing import Any

import click

from tierline.base.terminal import harmless, percent, print_table
from tierline.planning.tables import Field, sections
from tierline.reports.figures import duration, usd


def print_plan(plan: dict[str, Any]) -> None:
    click.secho(harmless(plan["verdict"]), bold=True)
    if traffic := plan["traffic"]:
        charged = usd(traffic["charged_monthly_usd"])
        click.echo(f"As routed so far, these calls come to {charged} a month, before idle time.")
    for warning in plan["warnings"]:
        click.echo(f"Warning: {harmless(warning)}")
    for section in sections(plan):
        click.secho(f"\n{section.title}", bold=True)
        click.echo(harmless(section.about))
        print_table(
            [">" * (field.form not in ("text", "code")) + field.header for field in section.fields],
            ([_shown(row[field.key], field) for field in section.fields] for row in section.rows),
        )


def _shown(value: Any, field: Field) -> str:
    if value is None or value == "":
        return field.blank.replace("\u2013", "-")
    match field.form:
        case "usd":
            return usd(value)
        case "percent":
            return percent(value)
        case "ms":
            return duration(value)
        case "count":
            return f"{value:,.0f}"
    return str(value)
