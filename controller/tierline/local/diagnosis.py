"""The checks behind `tierline doctor`. None changes anything or pays for a call."""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from tierline.base.errors import ConfigError, Forbidden, TierlineError, Unavailable
from tierline.base.state_dir import is_running
from tierline.base.worker_commands import worker_command
from tierline.client import Client
from tierline.config import environment
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.db.revisions import current_revision, require_current_schema
from tierline.ledger.invariants import Verdict, check_invariants
from tierline.local.datadir import find_data_dir
from tierline.local.postgres import data_major
from tierline.local.programs import POSTGRES, REDIS, describe
from tierline.local.servers import external_url
from tierline.project.configs import describe_outdated, outdated_parts
from tierline.project.policies import current_version, load_policy
from tierline.project.policy_check import check_policy
from tierline.project.project import Project
from tierline.tasks.deliveries import failing_webhooks
from tierline.tasks.health import find_obstacles
from tierline.tasks.leases import stranded_versions
from tierline.traces.outbox import failing_exporters


def diagnose(*, is_thorough: bool = False) -> Iterator[Verdict]:
    try:
        project = Project()
    except TierlineError as error:
        yield Verdict("config", False, str(error))
        return
    yield Verdict("config", True, str(project.path))
    if project.has_policy:
        yield _check("policy file", lambda: project.policy.version)
        yield _check("workflows", partial(_list_workflows, project))
        yield from _check_rules(project)
    yield from _check_tiers(project)
    for name in project.config.webhooks:
        yield _check(f"webhook {name}", partial(_check_secret, project, name))

    state_dir = environment.state_dir(project.path)
    private = [kind for kind in (POSTGRES, REDIS) if not external_url(state_dir, kind)]
    if is_running(state_dir) or not private:
        yield from _check_services(project, is_thorough)
        return
    for kind in private:
        major = data_major(find_data_dir(state_dir)) if kind is POSTGRES else None
        yield _check(kind.name, partial(describe, kind, major))
    yield Verdict("services", True, "not running; `tierline up` starts them")


def _check(name: str, look: Callable[[], str]) -> Verdict:
    try:
        return Verdict(name, True, look())
    except TierlineError as error:
        return Verdict(name, False, str(error))


def _list_workflows(project: Project) -> str:
    return ", ".join(f"{w.name} v{w.version}" for w in project.catalog)


def _check_rules(project: Project) -> list[Verdict]:
    try:
        problems = check_policy(project, project.policy_file)
    except TierlineError:
        return []  # The policy or the workflows do not load, which has been said.
    return [Verdict("policy", not problem.is_fault, str(problem)) for problem in problems]


def _check_secret(project: Project, webhook: str) -> str:
    project.secrets.webhook_secret(webhook)
    return "its secret is set"


def _check_tiers(project: Project) -> Iterator[Verdict]:
    command = worker_command("check-tiers", project.file.path)
    checked = subprocess.run(command, capture_output=True, text=True, check=False)
    for line in checked.stdout.splitlines():
        name, ok, detail = json.loads(line)
        yield Verdict(f"tier {name}", ok, detail)
    if checked.returncode:
        last_line = checked.stderr.strip().rpartition("\n")[2] or f"status {checked.returncode}"
        yield Verdict("tiers", False, f"the check crashed ({last_line}); install Tierline again")


def _check_services(project: Project, is_thorough: bool) -> Iterator[Verdict]:
    database = Database(environment.setting(environment.DATABASE_URL))
    broker = Broker(environment.setting(environment.BROKER_URL))

    def postgres() -> str:
        require_current_schema(database)
        return f"{database.address}, schema {current_revision(database)}"

    def redis() -> str:
        broker.ping()
        return broker.address

    def policy_in_force() -> str:
        if not (version := current_version(database)):
            return "none yet"
        project.require_tiers(load_policy(database, version), version)
        return version

    def config_in_force() -> str:
        if outdated := outdated_parts(database, project):
            raise ConfigError(describe_outdated(project, outdated))
        return "none is newer than this one"

    def workers() -> str:
        if obstacles := find_obstacles(project.config, database, broker):
            raise Unavailable(". ".join(obstacles))
        for workflow, version, count in stranded_versions(database):
            raise Unavailable(
                f"no runner has version {version} of '{workflow}', which queued tasks need "
                f"({count:,}); deploy it again, or cancel them and run `tierline retry --fresh`"
            )
        return "tasks can run"

    def api() -> str:
        with Client() as client:
            # A key that may not read tasks has reached the API all the same.
            with suppress(Forbidden):
                client.tasks(limit=1)
            return client.url

    reachable = [_check("Postgres", postgres), _check("Redis", redis)]
    yield from reachable
    if reachable[0].ok:
        lease_s = project.config.runner.lease
        try:
            yield from check_invariants(database, lease_s, is_thorough=is_thorough)
        except TierlineError as error:
            yield Verdict("invariants", False, str(error))
    if all(verdict.ok for verdict in reachable):
        yield _check("config in force", config_in_force)
        yield _check("policy in force", policy_in_force)
        yield _check("workers", workers)
        yield _check("API", api)
        for row in failing_webhooks(database):
            detail = (
                f"{row['count']} deliveries are being retried ({row['problem']}); check its `url`"
            )
            yield Verdict(f"webhook {row['webhook']}", False, detail)
        for row in failing_exporters(database):
            detail = f"{row['count']} spans wait ({row['problem']}); check its `url` and headers"
            yield Verdict(f"exporter {row['name']}", False, detail)
