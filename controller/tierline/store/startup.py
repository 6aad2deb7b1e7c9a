"""Gives SQL the settings that it needs from the config, as a process starts."""

from tierline.config.project import Project
from tierline.store.bookkeeping import adopt_prices
from tierline.store.budgets import adopt_caps
from tierline.store.database import Database, storable
from tierline.store.deliveries import subscribe
from tierline.store.migrate import one_start_at_a_time, open_database
from tierline.store.policies import adopt_file
from tierline.store.retention import adopt_retention
from tierline.store.span_outbox import subscribe_exporters


def open_and_publish(project: Project, *, check_connections: bool = True) -> Database:
    """What a runner or the API does first."""
    project.check()
    database = open_database(project.path, check_connections=check_connections)
    with one_start_at_a_time(database):
        publish(database, project)
    return database


def publish(database: Database, project: Project) -> None:
    """Put the project's time zone, prices, webhooks, retention, caps and policy into force."""
    path = storable(str(project.path))
    database.rows("UPDATE tierline.settings SET config_path = :path", path=path)
    adopt_prices(database, project.config)
    subscribe(database, project.config.webhooks)
    subscribe_exporters(database, project.config.traces.export)
    adopt_retention(database, project.config.retention)
    adopt_caps(database, project.config.budgets)
    if project.has_policy:
        adopt_file(database, project.policy)


def publish_if_first(database: Database, project: Project) -> None:
    """For a command that books costs where no runner or API has ever started."""
    if database.value("SELECT config_path FROM tierline.settings") is None:
        adopt_prices(database, project.config)
        adopt_retention(database, project.config.retention)


def is_deployed(database: Database, project: Project) -> bool:
    """False for a copy, as on a laptop, whose edits say nothing of the files that runners read."""
    path = database.value("SELECT config_path FROM tierline.settings")
    return path in (None, storable(str(project.path)))
