"""`tierline doctor`."""

import click

from tierline.local.diagnosis import diagnose


@click.command()
@click.option(
    "--all", "is_thorough", is_flag=True, help="Check every task, however long that takes."
)
def doctor(is_thorough: bool) -> None:
    """Say what is wrong with the project, its tiers, its services or its books."""
    faults = 0
    for finding in diagnose(is_thorough=is_thorough):
        faults += not finding.ok
        mark = click.style("ok  ", fg="green") if finding.ok else click.style("FAIL", fg="red")
        click.echo(f"{mark} {finding.name}: {finding.detail}")
    if faults:
        raise SystemExit(1)
