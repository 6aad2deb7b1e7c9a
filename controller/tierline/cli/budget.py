"""`tierline budget`."""

import click

from tierline.cli.options import config_option, json_option


@click.group()
def budget() -> None:
    """See the caps in force, or change them with no restart."""


@budget.command("list")
@config_option
@json_option
def list_budgets(as_json: bool) -> None:
    """Each cap, with what is spent and held in this period."""
    from tierline.cli.display import print_table
    from tierline.reports.figures import usd
    from tierline.store.budgets import list_caps
    from tierline.store.migrate import open_database
    from tierline.wire import to_json

    caps = list_caps(open_database())
    if as_json:
        click.echo(to_json(caps, indent=2))
    elif not caps:
        click.echo("No cap is in force. Add `budgets` to the config; `tierline budget apply` it.")
    else:
        print_table(
            ["tenant", "feature", "workflow", "per", ">cap", ">spent", ">held"],
            [
                (
                    *(cap[name] or "all" for name in ("tenant", "feature", "workflow")),
                    cap["per"] + (" (overflow)" if cap["overflow"] else ""),
                    *(usd(cap[name]) for name in ("usd", "spent_usd", "held_usd")),
                )
                for cap in caps
            ],
        )


@budget.command()
@config_option
def apply() -> None:
    """Put the config's `budgets` into force, and wake the tasks that wait for money."""
    from tierline.config.project import Project
    from tierline.store.budgets import note_configs_caps, publish_caps
    from tierline.store.migrate import open_database
    from tierline.store.startup import is_deployed
    from tierline.store.tasks import TaskFilter, list_tasks

    project = Project()
    project.check_budgets()
    budgets, database = project.config.budgets, open_database()
    has_changed = publish_caps(database, budgets)
    if is_deployed(database, project):
        note_configs_caps(database, budgets)
    click.echo("Now in force:" if has_changed else "Already in force:")
    click.echo("\n".join(f"  {cap}" for cap in budgets) or "  no cap")
    for field in ("tenant", "feature"):
        for name in dict.fromkeys(filter(None, (getattr(cap, field) for cap in budgets))):
            if not list_tasks(database, TaskFilter.model_validate({field: name, "limit": 1})):
                click.echo(
                    f"No task has had the {field} '{name}' yet; check its spelling.", err=True
                )
