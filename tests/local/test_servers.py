import os
import shutil
import socket
import stat
from contextlib import closing, suppress
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest
import redis

from tests.local.support import eventually, family, kill_9, sql, survivors
from tierline.base.errors import ConfigError, Unavailable
from tierline.local import conda
from tierline.local.datadir import find_data_dir
from tierline.local.postgres import data_major
from tierline.local.programs import POSTGRES, REDIS, describe
from tierline.local.servers import PrivateServers, discard, external_url


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(scope="module")
def shared_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("shared") / ".tierline"


@pytest.fixture(scope="module")
def servers(shared_dir):
    old_umask = os.umask(0)  # Privacy must not depend on the user's umask.
    try:
        started = PrivateServers(shared_dir).__enter__()
    finally:
        os.umask(old_umask)
    yield started
    started.__exit__()
    discard(shared_dir)


def test_servers_are_durable_and_unprivileged(servers):
    settings = {"server_encoding": "UTF8", "fsync": "on", "max_connections": "200"}
    assert {name: sql(servers.database_url, f"SHOW {name}") for name in settings} == settings
    assert redis.from_url(servers.broker_url).info()["aof_enabled"] == 1
    for server in (servers.postgres, servers.redis):
        assert psutil.Process(server.pid).username() not in ("root", "nobody")


def test_exported_private_urls_are_not_taken_for_the_users_own(servers, shared_dir, monkeypatch):
    for kind, server in ((POSTGRES, servers.postgres), (REDIS, servers.redis)):
        monkeypatch.setenv(kind.url_variable, server.url)
        assert external_url(shared_dir, kind) is None
        assert external_url(shared_dir.with_name("another project"), kind) == server.url
        theirs = server.url.replace(urlsplit(server.url).password, "theirs")
        monkeypatch.setenv(kind.url_variable, theirs)
        assert external_url(shared_dir, kind) == theirs


def test_servers_listen_on_loopback_only(servers):
    assert sql(servers.database_url, "SHOW listen_addresses") == "127.0.0.1"
    assert sql(servers.database_url, "SHOW unix_socket_directories") == ""
    assert redis.from_url(servers.broker_url).config_get("bind") == {"bind": "127.0.0.1"}


@pytest.mark.parametrize("password", ["", "wrong"])
def test_a_wrong_or_missing_password_is_refused(servers, password):
    def with_password(url):
        return url.replace(urlsplit(url).password, password)

    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(with_password(servers.database_url))
    with pytest.raises(redis.AuthenticationError):
        redis.from_url(with_password(servers.broker_url)).ping()


def test_files_are_closed_and_passwords_hidden(servers, shared_dir):
    data_dir = find_data_dir(shared_dir)
    assert mode(shared_dir) == 0o700
    assert (shared_dir / ".gitignore").read_text() == "*\n"
    assert mode(data_dir) & 0o067 == 0
    for path in [*shared_dir.rglob("*"), *data_dir.rglob("*")]:
        with suppress(FileNotFoundError):
            assert mode(path) & 0o077 == 0, path
    visible = [log.read_text() for log in (shared_dir / "logs").iterdir()]
    for server in (servers.postgres, servers.redis):
        visible += psutil.Process(server.pid).cmdline()
    for url in (servers.database_url, servers.broker_url):
        assert urlsplit(url).password not in " ".join(visible)


def test_data_in_use_is_neither_shared_nor_discarded(servers, shared_dir):
    with pytest.raises(ConfigError, match=rf"already running \(pid {os.getpid()}\)"):
        PrivateServers(shared_dir).__enter__()
    with pytest.raises(ConfigError, match="already running"):
        discard(shared_dir)
    assert sql(servers.database_url, "SELECT 1") == 1


def test_revive_restarts_killed_servers_even_with_a_busy_backend(servers):
    sql(servers.database_url, "CREATE TABLE revived AS SELECT 7 AS n")
    with closing(psycopg.connect(servers.database_url)) as busy:
        busy.pgconn.send_query(b"DO $$ BEGIN LOOP END LOOP; END $$")
        backend = psutil.Process(busy.info.backend_pid)
        eventually(lambda: backend.status() == psutil.STATUS_RUNNING)
        kill_9([psutil.Process(servers.postgres.pid), psutil.Process(servers.redis.pid)])
        servers.revive()
    assert not survivors([backend])
    assert sql(servers.database_url, "SELECT n FROM revived") == 7
    assert redis.from_url(servers.broker_url).ping()


def test_a_stopped_server_starts_again(servers):
    servers.redis.stop()
    assert servers.redis.pid is None
    servers.redis.start()
    assert redis.from_url(servers.broker_url).ping()


def test_a_copy_of_a_running_project_leaves_the_original_alone(new_state_dir):
    original_dir, copy_dir = new_state_dir("original"), new_state_dir("copy")
    with PrivateServers(original_dir) as original:
        pids = original.postgres.pid, original.redis.pid
        shutil.copytree(original_dir, copy_dir)
        with PrivateServers(copy_dir) as copy:
            sql(copy.database_url, "CREATE TABLE only_in_copy ()")
        discard(copy_dir)
        assert (original.postgres.pid, original.redis.pid) == pids
        assert sql(original.database_url, "SELECT to_regclass('only_in_copy')") is None


def test_data_and_urls_outlive_a_restart_in_a_deep_private_path(new_state_dir, tmp_path):
    home = tmp_path / "home"
    home.mkdir(mode=0o700)
    state_dir = new_state_dir(home / ("it's deep " * 12 + "a") / ("très loin " * 12 + "b"))
    with PrivateServers(state_dir) as first:
        sql(first.database_url, "CREATE TABLE kept AS SELECT 'olá' AS word")
        redis.from_url(first.broker_url).set("kept", "yes")
        ours = family(first.postgres.pid) + family(first.redis.pid)
    assert not survivors(ours)
    with PrivateServers(state_dir) as second:
        assert (second.database_url, second.broker_url) == (first.database_url, first.broker_url)
        assert sql(second.database_url, "SELECT word FROM kept") == "olá"
        assert redis.from_url(second.broker_url).get("kept") == b"yes"
    assert mode(home) == 0o700


def test_a_moved_project_keeps_its_data_until_it_is_discarded(new_state_dir):
    before, after = new_state_dir("before"), new_state_dir("after")
    with PrivateServers(before, postgres=False) as servers:
        redis.from_url(servers.broker_url).set("kept", "yes")
    before.parent.rename(after.parent)
    with PrivateServers(after, postgres=False) as servers:
        assert redis.from_url(servers.broker_url).get("kept") == b"yes"
    data_dir = find_data_dir(after)
    discard(after)
    assert not data_dir.exists()


def test_a_taken_port_is_reported_while_running_and_replaced_on_restart(state_dir):
    said = []
    with PrivateServers(state_dir, postgres=False, say=said.append) as servers:
        port = urlsplit(servers.broker_url).port
        kill_9([psutil.Process(servers.redis.pid)])
        squatter = socket.create_server(("127.0.0.1", port))
        servers.revive()
    assert f"another program took Redis's port, {port}" in said[-1]
    with squatter, PrivateServers(state_dir, postgres=False) as servers:
        assert urlsplit(servers.broker_url).port != port
        assert redis.from_url(servers.broker_url).ping()


def test_a_failed_start_names_the_cause_and_leaves_nothing_running(state_dir, monkeypatch):
    with PrivateServers(state_dir, redis=False):
        cluster = find_data_dir(state_dir) / "postgres"
    before = set(psutil.Process().children())
    with (cluster / "postgresql.conf").open("a") as config:
        config.write("no_such_setting = 1\n")
    with pytest.raises(Unavailable, match=r"did not start .*contains errors.*postgres\.log$"):
        PrivateServers(state_dir).__enter__()
    assert set(psutil.Process().children()) == before

    (cluster / "PG_VERSION").write_text("99\n")
    monkeypatch.setattr(conda, "find_installer", lambda: None)
    with pytest.raises(ConfigError, match="data needs Postgres 99"):
        PrivateServers(state_dir).__enter__()
    with pytest.raises(ConfigError, match="data needs Postgres 99"):
        describe(POSTGRES, data_major(cluster.parent))


def test_a_damaged_data_id_never_becomes_a_path(tmp_path):
    victim = tmp_path / "victim"
    victim.mkdir()
    (tmp_path / "data-id").write_text(str(victim))
    with pytest.raises(ConfigError, match="data-id is damaged"):
        discard(tmp_path)
    assert victim.exists()
