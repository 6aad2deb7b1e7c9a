"""Gives SQL the settings that it needs from the config, as a process starts."""

import logging

from tierline.base.text import storable
from tierline.config.shipped import SHIPPED
from tierline.db.database import Database
from tierline.db.migrate import one_start_at_a_time, open_database
from tierline.ledger.bookkeeping import adopt_prices
from tierline.ledger.budgets import note_configs_caps, publish_caps
from tierline.project import configs
from tierline.project.policies import adopt_file, apply_policy, current_version, load_policy
from tierline.project.project import Project
from tierline.retention.expiry import adopt_retention
from tierline.tasks.deliveries import subscribe
from tierline.traces.outbox import subscribe_exporters

log = logging.getLogger(__name__)


def open_and_publish(project: Project, *, check_connections: bool = True) -> Database:
    """What a runner or the API does first."""
    project.check()
    database = open_database(project.path, check_connections=check_connections)
    with one_start_at_a_time(database):
        publish(database, project)
    return database


def publish(database: Database, project: Project) -> None:
    """Put the project into force, unless it is older than the one that is: then it follows that."""
    if outdated := configs.follow_in_force(database, project):
        log.warning("%s", configs.describe_outdated(project, outdated))
    else:
        _put_into_force(database, project)
        configs.record_config(database, project)
    configs.record_start(database, project)


def force_config(database: Database, project: Project) -> None:
    """As `publish` does with a new project, and over whatever commands have applied."""
    if project.has_policy:
        apply_policy(database, project.policy, None, "by `tierline config apply`")
    publish_caps(database, project.config.budgets)
    _put_into_force(database, project)
    configs.record_config(database, project, is_forced=True)
    configs.record_start(database, project)


def _put_into_force(database: Database, project: Project) -> None:
    path = storable(str(project.path))
    database.rows("UPDATE tierline.settings SET config_path = :path", path=path)
    adopt_prices(database, project.config)
    subscribe(database, project.config.webhooks)
    subscribe_exporters(database, project.config.traces.export)
    adopt_retention(database, project.config.retention)
    # Only caps that have changed in the file count, so a restart undoes no apply.
    if note_configs_caps(database, project.config.budgets):
        publish_caps(database, project.config.budgets)
    if project.has_policy:
        adopt_file(database, project.policy, is_shipped=project.config.policy in SHIPPED)


def require_tiers_in_force(database: Database, project: Project) -> None:
    """A runner in an old folder would fail or misroute the steps of a tier that it lacks."""
    if configs.outdated_parts(database, project) and (version := current_version(database)):
        project.require_tiers(load_policy(database, version), version)


def publish_if_first(database: Database, project: Project) -> None:
    """For a command that books costs: at the prices in force, or its own if there are none."""
    configs.follow_in_force(database, project)
    if database.value("SELECT config_path FROM tierline.settings") is None:
        adopt_prices(database, project.config)
        adopt_retention(database, project.config.retention)
