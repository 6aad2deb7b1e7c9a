"""Signals and kill -9, sent to a real parent process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.local.support import eventually, family, kill_9, sql, survivors, watchdogs
from tierline.base.errors import ConfigError
from tierline.base.state_dir import is_running, project_lock
from tierline.local.servers import PrivateServers, discard
from tierline.local.supervisor import Supervisor

WORKER = "sleep 300 & touch ready; wait"
STUBBORN_WORKER = "trap 'touch asked' TERM; touch ready; while :; do sleep 0.1; done"


class Up:
    def __init__(self, state_dir, worker):
        self.state_dir = state_dir
        (state_dir / "ready").unlink(missing_ok=True)
        argv = [sys.executable, Path(__file__).with_name("stub_up.py"), state_dir, worker]
        self.popen = subprocess.Popen(
            argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        self.pid = self.popen.pid
        self.processes = family(self.pid)

    def ready(self):
        self.database_url = self.popen.stdout.readline().strip()
        assert self.database_url, self.popen.stderr.read()
        eventually((self.state_dir / "ready").exists)
        self.processes = family(self.pid)
        return self

    def assert_stops_cleanly(self):
        assert self.popen.communicate(timeout=60)[1] == ""
        assert self.popen.returncode == 0
        assert not survivors(self.processes)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("stopping") / ".tierline"
    yield state_dir
    discard(state_dir)


@pytest.fixture
def up(project):
    runs = []

    def start(worker=WORKER, state_dir=project):
        runs.append(Up(state_dir, worker))
        return runs[-1]

    yield start
    for run in runs:
        run.popen.terminate()
        run.popen.communicate()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stop_signal_leaves_no_process(up, number):
    if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("the tests run under nohup, which Tierline respects")
    run = up().ready()
    os.killpg(run.pid, number)  # As a terminal does.
    run.assert_stops_cleanly()


def test_servers_outlast_workers_and_a_second_ctrl_c_leaves_no_process(up, project):
    run = up(STUBBORN_WORKER).ready()
    os.killpg(run.pid, signal.SIGINT)
    eventually((project / "asked").exists)
    assert sql(run.database_url, "SELECT 1") == 1
    os.killpg(run.pid, signal.SIGINT)
    run.assert_stops_cleanly()


def test_ctrl_c_during_the_first_start_leaves_no_process_and_no_half_database(state_dir, up):
    run = up(state_dir=state_dir)
    eventually((state_dir / "logs" / "postgres.log").exists)
    run.processes = eventually(lambda: family(run.pid)[1:])
    os.killpg(run.pid, signal.SIGINT)
    run.assert_stops_cleanly()
    with PrivateServers(state_dir) as servers:
        assert sql(servers.database_url, "SELECT current_database()") == "tierline"


def test_children_follow_a_parent_that_was_killed(up):
    run = up().ready()
    run.popen.kill()
    eventually(lambda: not survivors(run.processes))


@pytest.mark.parametrize("orphans", [True, False], ids=["parent and watchdogs", "everything"])
def test_a_start_after_kill_9_recovers(up, project, orphans):
    run = up().ready()
    sql(run.database_url, f"CREATE TABLE kept_{orphans} AS SELECT 7 AS n")
    kill_9(watchdogs(run.pid))
    kill_9(run.processes[:1] if orphans else run.processes)
    assert bool(survivors(run.processes)) == orphans
    assert not is_running(project)

    said = []
    with (
        project_lock(project),
        PrivateServers(project, say=said.append) as servers,
        Supervisor(project, said.append),
    ):
        assert not survivors(run.processes)
        assert servers.database_url == run.database_url
        assert sql(servers.database_url, f"SELECT n FROM kept_{orphans}") == 7
    assert sum("left behind" in line for line in said) == (2 if orphans else 0)


def test_a_second_run_is_told_the_pid_of_the_first(up, project):
    run = up().ready()
    assert is_running(project)
    refusal = pytest.raises(ConfigError, match=rf"already running \(pid {run.pid}\)")
    with refusal, project_lock(project):
        pass
