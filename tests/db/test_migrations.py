import subprocess
from contextlib import ExitStack, chdir, closing, contextmanager

import psutil
import psycopg
import pytest
from click.testing import CliRunner

from tests.support.books import Books
from tests.support.cluster import (
    TIERLINE,
    clean_environment,
    eventually,
    migrated_database,
    new_database,
)
from tests.upgrade.declaration import DECLARED, declaration_of
from tierline import ConfigError
from tierline.cli.main import cli
from tierline.db.database import Database
from tierline.db.migrate import migrate, one_start_at_a_time
from tierline.db.revisions import known_revisions

CONFIG = f"""
workflows: [{Books.__module__}]
policy: all-frontier
tiers:
  frontier: {{engine: openai, model: m, base_url: SERVER, price: {{usd_per_hour: 1}}}}
evals: {{cases: {{workflow: scripted, file: cases.jsonl}}}}
"""
FILES = {
    "tierline.yaml": CONFIG,
    "cases.jsonl": '{"steps": [], "expected": 1}\n',
    "policy.yaml": "{name: other, rules: [{route: [frontier]}]}",
    "bill.csv": "day,model,cost\n2026-01-01,m,1\n",
    "rates.csv": "month,currency,per_usd\n2026-01,EUR,1\n",
    "outcomes.csv": "key,event\nT-1,resolved\n",
    "spans.json": '{"resourceSpans": []}',
}
ARGUMENTS = {
    "budget release": "--all",
    "close": "2026-01",
    "erase": "--tenant acme --yes",
    "export": "-o out.csv",
    "hardware scale": "frontier 1",
    "key create": "desk --role submit",
    "key revoke": "desk",
    "learned import": "step outcomes.csv --source census",
    "learned resume": "step",
    "learned rollback": "step",
    "outcomes add": "--key T-1 --event resolved",
    "outcomes import": "outcomes.csv",
    "policy apply": "policy.yaml",
    "policy canary share": "5%",
    "policy canary start": "policy.yaml --share 5%",
    "policy replay": "policy.yaml",
    "policy tune": "--min-accuracy 0.9",
    "rates import": "rates.csv",
    "reconcile": "bill.csv",
    "traces import": "spans.json",
}
THROUGH_THE_API = ("answer", "cancel", "list", "questions", "retry", "show", "signal", "submit")
WITH_NO_DATABASE = ("bench", "env", "init", "schema", "policy check")
# `restore` is in tests/upgrade, and `demo` makes a database of its own.
ELSEWHERE = ("backup", "restore", "demo")
PROCESSES = ("worker", "up --port 0", "serve --port 0")
REFUSAL = "schema (9999) is newer than this release's"


@pytest.fixture
def url(shared_servers):
    return new_database(shared_servers)


@pytest.fixture
def project(shared_servers, module_model_server, tmp_path, pytestconfig):
    """Gives the environment of its processes."""
    server = module_model_server.base_url
    for name, text in FILES.items():
        (tmp_path / name).write_text(text.replace("SERVER", server))
    return lambda url: clean_environment(
        TIERLINE_DATABASE_URL=url,
        TIERLINE_BROKER_URL=shared_servers.broker_url,
        TIERLINE_URL=server,
        TIERLINE_ADMIN_KEY="key",
        PYTHONPATH=str(pytestconfig.rootpath),
    )


@contextmanager
def started(commands, folder, env):
    with ExitStack() as running:
        processes = []
        for command in commands:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            process = subprocess.Popen([*TIERLINE, *command.split()], cwd=folder, env=env, **pipes)
            processes.append(running.enter_context(process))
            running.callback(process.kill)
        yield processes


def wait_until_blocked(database, count):
    waiting = """
        SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock'
    """
    eventually(lambda: database.value(waiting) == count)


def commands_under(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_under(command, f"{prefix}{name} ")
        else:
            yield prefix + name


def test_processes_that_start_together_make_the_declared_schema_once(url, project, tmp_path):
    with closing(Database(url)) as database, ExitStack() as running:
        with one_start_at_a_time(database):
            processes = running.enter_context(started(["migrate"] * 2, tmp_path, project(url)))
            wait_until_blocked(database, 2)
        said = f"The schema of {database.address} is at {known_revisions()[-1]}.\n"
        assert [process.communicate()[0] for process in processes] == [said] * 2
    fix = "if the change is meant, run scripts/record-schema"
    assert declaration_of(url).splitlines() == DECLARED.read_text().splitlines(), fix


def test_apis_that_start_together_publish_once_and_listen_on_loopback(
    shared_servers, project, tmp_path
):
    url = migrated_database(shared_servers)
    with closing(Database(url)) as database, ExitStack() as running:
        with psycopg.connect(url) as holder:
            holder.execute("LOCK tierline.policy_activations IN EXCLUSIVE MODE")
            apis = running.enter_context(started(["serve --port 0"] * 2, tmp_path, project(url)))
            wait_until_blocked(database, 2)
        for api in apis:
            assert "are at http://127.0.0.1:" in api.stdout.readline()
            sockets = psutil.Process(api.pid).net_connections()
            assert [s.laddr.ip for s in sockets if s.status == "LISTEN"] == ["127.0.0.1"]
        assert database.value("SELECT count(*) FROM tierline.policy_activations") == 1


def test_every_entry_point_refuses_a_newer_schema(shared_servers, project, tmp_path):
    """Commands are found from the CLI, so a new one must refuse too, or be listed above."""
    url = migrated_database(shared_servers)
    with closing(Database(url)) as database:
        database.rows("UPDATE tierline.alembic_version SET version_num = '9999'")
    apart = {*THROUGH_THE_API, *WITH_NO_DATABASE, *ELSEWHERE, *(p.split()[0] for p in PROCESSES)}
    env, said = project(url), {}
    with started(PROCESSES, tmp_path, env) as processes, chdir(tmp_path):
        for name in set(commands_under(cli)) - apart:
            done = CliRunner().invoke(cli, f"{name} {ARGUMENTS.get(name, '')}", env=env)
            said[name] = (done.exit_code, done.output)
        for name, process in zip(PROCESSES, processes, strict=True):
            output = process.communicate(timeout=90)[0]
            said[name] = (process.returncode, output)
    others = [
        f"{name}: {output}"
        for name, (status, output) in said.items()
        if status == 0 or REFUSAL not in " ".join(output.split()) or "Traceback" in output
    ]
    assert not others, "\n".join(others)


def test_a_schema_that_became_newer_during_the_wait_is_refused(url, project, tmp_path):
    with closing(Database(url)) as database, ExitStack() as running:
        with one_start_at_a_time(database) as newer_release:
            [process] = running.enter_context(started(["migrate"], tmp_path, project(url)))
            wait_until_blocked(database, 1)
            newer_release.exec_driver_sql(
                "CREATE SCHEMA tierline; "
                "CREATE TABLE tierline.alembic_version AS SELECT '9999' AS version_num"
            )
        assert process.communicate()[0].startswith(f"Error: the database's {REFUSAL}")


def test_a_missing_schema_is_named(url, project):
    assert "run `tierline migrate`" in CliRunner().invoke(cli, "report", env=project(url)).stderr


def test_a_schema_that_is_taken_is_left_alone(url):
    with closing(Database(url)) as database:
        database.rows("CREATE SCHEMA finance CREATE TABLE tasks (theirs integer)")
        with pytest.raises(ConfigError, match="already exists"):
            migrate(database)
        assert database.value("SELECT to_regnamespace('tierline')") is None
