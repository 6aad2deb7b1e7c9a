"""Runs the commands of docs/operators/data.md, each on what the one before left."""

import os
import stat
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import psycopg
import pytest
from click.testing import CliRunner

from tests.support import manual
from tests.support.cluster import clean_environment, new_database
from tests.upgrade.dumps import (
    REVISIONS,
    assert_same_figures,
    dump_of,
    load,
    postgres_tool,
    recorded_figures,
)
from tierline.base.state_dir import project_lock
from tierline.cli.main import cli
from tierline.local import postgres
from tierline.local.servers import PrivateServers, discard

UP_BACKUP, UP_RESTORE, OWN_BACKUP, OWN_RESTORE, COMPOSE_BACKUP, COMPOSE_RESTORE = manual.blocks(
    "operators/data", "sh", "Back up and restore"
)
# Runs here what Compose would run in the container, and nothing else.
DOCKER = 'docker() { if [[ "$*" == "compose exec -T postgres "* ]]; then "${@:5}"; fi; }\n'
NEWEST = REVISIONS[-1]
ERASE_AND_REVOKE = """
    WITH revoked AS (UPDATE tierline.keys SET revoked_at = now() WHERE name = 'leaked')
    SELECT tierline.erase_task(id, false),
        (SELECT sum(tierline.erase_refused_messages(tenant, NULL)) FROM tierline.refused_messages)
    FROM (SELECT id FROM tierline.tasks WHERE state = 'completed' AND input IS NOT NULL LIMIT 1) t
"""
WHAT_IS_GONE = """
    SELECT (SELECT count(*) FROM tierline.tasks WHERE input IS NULL),
           (SELECT count(revoked_at) FROM tierline.keys),
           (SELECT count(*) FROM tierline.refused_messages WHERE message = '')
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "tierline.yaml").touch()
    with (
        chdir(tmp_path),
        patch.dict(os.environ, clean_environment(), clear=True),
        patch.dict(postgres._SETTINGS, fsync="off"),
    ):
        yield tmp_path / ".tierline"
        discard(tmp_path / ".tierline")


def shell(script, **variables):
    folders = [postgres_tool("psql").parent, Path(sys.executable).parent, os.environ["PATH"]]
    env = os.environ | variables | {"PATH": os.pathsep.join(map(str, folders))}
    done = subprocess.run(["bash", "-euc", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def sql(url, query):
    with psycopg.connect(url) as connection:
        return connection.execute(query).fetchone()


def tierline(line, status=0, **variables):
    done = CliRunner().invoke(cli, line.split()[1:], env=variables, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def test_a_database_passes_through_every_kind_of_backup_unchanged(shared_servers, project):
    dump, original = Path("tierline.dump"), load(shared_servers, dump_of(NEWEST))
    sql(original, "INSERT INTO tierline.keys VALUES ('a', 'leaked', 'admin') RETURNING name")
    shell(OWN_BACKUP.replace("tierline.dump", "older.dump"), TIERLINE_DATABASE_URL=original)
    before = sql(original, WHAT_IS_GONE)
    sql(original, ERASE_AND_REVOKE)
    gone = sql(original, WHAT_IS_GONE)
    assert all(was < now for was, now in zip(before, gone, strict=True))
    shell(OWN_BACKUP, TIERLINE_DATABASE_URL=original)
    tierline(UP_RESTORE)
    said = tierline("tierline restore older.dump --replace")

    Path("half.dump").write_bytes(dump.read_bytes()[:-20_000])
    with psycopg.connect(original) as connection:
        connection.execute("UPDATE tierline.alembic_version SET version_num = '9999'")
    shell(OWN_BACKUP.replace("tierline.dump", "newer.dump"), TIERLINE_DATABASE_URL=original)
    assert "give --replace" in tierline("tierline restore tierline.dump", 1)
    assert "nothing was changed" in tierline("tierline restore half.dump --replace", 1)
    assert "upgrade Tierline" in tierline("tierline restore newer.dump --replace", 1)
    dump.unlink()
    tierline(UP_BACKUP)
    assert stat.S_IMODE(dump.stat().st_mode) == 0o600

    with project_lock(project), PrivateServers(project, redis=False) as up:
        assert "stop it first" in tierline(UP_RESTORE, 1)
        url = urlsplit(up.database_url)
        inside = {"PGHOST": url.hostname, "PGPORT": str(url.port), "PGPASSWORD": url.password}
        shell(DOCKER + COMPOSE_RESTORE, **inside)
        dump.unlink()
        shell(DOCKER + COMPOSE_BACKUP, **inside)
        tierline("tierline backup running.dump")

    restored = new_database(shared_servers)
    shell(OWN_RESTORE, TIERLINE_DATABASE_URL=restored)
    assert_same_figures(restored, recorded_figures(NEWEST))
    assert sql(restored, WHAT_IS_GONE) == gone
    assert "Tasks erased again: 1. Keys revoked again: 1." in said
    assert Path("running.dump").stat().st_size > dump.stat().st_size * 0.9


def test_the_commands_leave_another_postgres_alone(shared_servers, project):
    Path("tierline.dump").touch()
    assert "no database yet" in tierline(UP_BACKUP, 1)
    for line in (UP_BACKUP, UP_RESTORE):
        said = tierline(line, 1, TIERLINE_DATABASE_URL=shared_servers.database_url)
        assert "use pg_dump and pg_restore" in said
