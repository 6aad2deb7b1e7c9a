"""`tierline serve`."""

import click

from tierline.base.logs import log_to_stderr
from tierline.cli.options import port_option
from tierline.config import environment
from tierline.db.broker import Broker
from tierline.project.project import Project
from tierline.server import serving as server
from tierline.server.app import create_app
from tierline.server.startup import open_and_publish
from tierline.server.upkeep import keeping_books


@click.command()
@port_option
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
def serve(host: str, port: int) -> None:
    """Run the HTTP API and the dashboard alone."""
    log_to_stderr()
    project = Project()
    admin_key = environment.setting(environment.ADMIN_KEY)
    broker = Broker(environment.setting(environment.BROKER_URL))
    with server.listen(host, port) as listener:
        database = open_and_publish(project)
        app = create_app(project, database, broker, admin_key)
        click.echo(f"The API and the dashboard are at http://{host}:{listener.getsockname()[1]}")
        with keeping_books(database, project.config):
            server.serve(app, listener)
