"""`tierline up`, `env` and `worker`."""

import os
import re
import shlex

import click

from tierline.base.worker_commands import WORKER_ENV, worker_command
from tierline.cli.options import port_option
from tierline.config import environment
from tierline.local.signals import stop_on_signals


@click.command()
@port_option
def up(port: int) -> None:
    """Run everything on this machine, until Ctrl-C."""
    with stop_on_signals():
        # These take a second, in which a stop signal must already be an orderly stop.
        from tierline.local.stack import running_stack
        from tierline.project.configs import describe_outdated, outdated_parts
        from tierline.project.policies import current_version
        from tierline.project.project import Project

        project = Project()
        with running_stack(project, port, click.echo) as stack:
            names = ", ".join(workflow.name for workflow in project.catalog)
            version = current_version(stack.database)
            logs = environment.state_dir(project.path) / "logs"
            command = "submit" if names else "traces import"
            for name, warning in stack.core_warnings().items():
                click.echo(f"{name}: {warning}")
            if outdated := outdated_parts(stack.database, project):
                click.echo(describe_outdated(project, outdated))
            click.echo(
                f"Tierline is up at {stack.url}" + (f", with policy {version}" if version else "")
            )
            click.echo(f"Workflows: {names or 'none'}. Logs: {logs}")
            click.echo(f"Dashboard: {stack.sign_in_link()}")
            click.echo(f"In another terminal, try `tierline {command}`. Ctrl-C stops everything.")
            stack.tend_forever()
    click.echo("Stopped.")


@click.command()
def env() -> None:
    """Print the services' URLs and the key, as NAME=value lines."""
    names = (environment.DATABASE_URL, environment.BROKER_URL, environment.URL)
    settings = {name: environment.setting(name) for name in (*names, environment.ADMIN_KEY)}
    settings[environment.DATABASE_URL] = environment.for_libpq(settings[environment.DATABASE_URL])
    for name, value in settings.items():
        # Quoted only where a shell would misread it, so that plain splitting works too.
        is_plain = re.fullmatch(r"[\w@%+=:,./?\[\]-]+", value)
        click.echo(f"{name}={value if is_plain else shlex.quote(value)}")


@click.command()
@click.option(
    "--tier", metavar="NAME", help="Serve this llama.cpp or learned tier instead of running tasks."
)
def worker(tier: str | None) -> None:
    """Run one runner, or one model worker."""
    argv = worker_command("runner" if tier is None else "model", environment.find_config(), tier)
    os.execve(argv[0], argv, os.environ | WORKER_ENV)
