"""Commands that run Tierline: all of it on one machine, or one process each."""

import os
import re
import shlex

import click

from tierline.cli.options import config_option, port_option
from tierline.config import environment


def say(line: str) -> None:
    click.echo(line)


@click.command()
@config_option
@port_option
def up(port: int) -> None:
    """Run everything on this machine, until Ctrl-C."""
    from tierline.local.signals import stop_on_signals

    with stop_on_signals():
        from tierline.local.stack import running_stack
        from tierline.project.configs import describe_outdated, outdated_parts
        from tierline.project.policies import current_version
        from tierline.project.project import Project

        project = Project()
        with running_stack(project, port, say) as stack:
            names = ", ".join(workflow.name for workflow in project.catalog)
            version = current_version(stack.database)
            logs = environment.state_dir(project.path) / "logs"
            command = "submit" if names else "traces import"
            for name, warning in stack.core_warnings().items():
                say(f"{name}: {warning}")
            if outdated := outdated_parts(stack.database, project):
                say(describe_outdated(project, outdated))
            say(f"Tierline is up at {stack.url}" + (f", with policy {version}" if version else ""))
            say(f"Workflows: {names or 'none'}. Logs: {logs}")
            say(f"Dashboard: {stack.sign_in_link()}")
            say(f"In another terminal, try `tierline {command}`. Ctrl-C stops everything.")
            stack.tend_forever()
    say("Stopped.")


@click.command()
@config_option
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
@config_option
def dashboard() -> None:
    """Print a link that signs you in to the dashboard, once."""
    from tierline.auth.sign_ins import sign_in_link
    from tierline.db.migrate import open_database

    key = os.environ.get("TIERLINE_KEY") or environment.setting(environment.ADMIN_KEY)
    say(sign_in_link(open_database(), environment.setting(environment.URL), key))


@click.command()
@config_option
def migrate() -> None:
    """Bring the database's schema up to this release."""
    from tierline.db import migrate as migrations
    from tierline.db.database import Database
    from tierline.db.revisions import current_revision

    database = Database(environment.setting(environment.DATABASE_URL))
    migrations.migrate(database)
    say(f"The schema of {database.address} is at {current_revision(database)}.")


@click.command()
@config_option
@port_option
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
def serve(host: str, port: int) -> None:
    """Run the HTTP API and the dashboard alone."""
    from tierline.base.logs import log_to_stderr
    from tierline.db.broker import Broker
    from tierline.project.project import Project
    from tierline.server import serving as server
    from tierline.server.app import create_app
    from tierline.server.startup import open_and_publish
    from tierline.server.upkeep import keeping_books

    log_to_stderr()
    project = Project()
    admin_key = environment.setting(environment.ADMIN_KEY)
    broker = Broker(environment.setting(environment.BROKER_URL))
    with server.listen(host, port) as listener:
        database = open_and_publish(project)
        app = create_app(project, database, broker, admin_key)
        say(f"The API and the dashboard are at http://{host}:{listener.getsockname()[1]}")
        with keeping_books(database, project.config):
            server.serve(app, listener)


@click.command()
@config_option
@click.option(
    "--tier", metavar="NAME", help="Serve this llama.cpp or learned tier instead of running tasks."
)
def worker(tier: str | None) -> None:
    """Run one runner, or one model worker."""
    from tierline.base.worker_commands import WORKER_ENV, worker_command

    argv = worker_command("runner" if tier is None else "model", environment.find_config(), tier)
    os.execve(argv[0], argv, os.environ | WORKER_ENV)
