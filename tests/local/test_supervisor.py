import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.local.support import eventually, survivors
from tierline.base.backoff import Backoff
from tierline.base.errors import ConfigError
from tierline.local.supervisor import Supervisor

# Leaves a grandchild that has neither its parent nor its session.
DAEMONISE = """
import subprocess
print(subprocess.Popen(["sleep", "300"], start_new_session=True).pid)
"""


@pytest.fixture
def said():
    return []


@pytest.fixture
def supervisor(state_dir, said):
    with Supervisor(state_dir, said.append) as supervisor:
        yield supervisor


def shell(supervisor, script, cwd, **env):
    supervisor.start("worker", ["sh", "-c", script], env={**os.environ, **env}, cwd=cwd)


def test_a_child_that_exits_is_reported_and_restarted(supervisor, said, state_dir, tmp_path):
    script = 'echo start; [ -e ran ] && exec sleep 300; touch ran; echo "no $WHAT" >&2; exit 3'
    shell(supervisor, script, tmp_path, WHAT="model")
    assert eventually(supervisor.exited) == {"worker": "no model"}
    supervisor.revive()
    log = state_dir / "logs" / "worker.log"
    eventually(lambda: log.read_text() == "start\nno model\nstart\n")
    assert supervisor.exited() == {}
    assert said == [f"worker exited with status 3 (no model); restarting it (log: {log})"]


def test_an_earlier_runs_output_is_not_given_as_the_cause(state_dir, tmp_path):
    for script, cause in [("echo old", "old"), ("true", "it wrote nothing")]:
        with Supervisor(state_dir, print) as supervisor:
            shell(supervisor, script, tmp_path)
            assert eventually(supervisor.exited) == {"worker": cause}


def test_restarts_slow_down_to_a_cap_and_recover():
    backoff = Backoff()
    assert [backoff.delay_s(uptime_s=1) for _ in range(8)] == [0, 1, 2, 4, 8, 16, 30, 30]
    assert backoff.delay_s(uptime_s=3600) == 0


def test_stop_kills_a_child_that_ignores_sigterm_and_its_children(supervisor, tmp_path):
    shell(supervisor, "trap '' TERM; env -i sleep 300 & echo pid $$; wait", tmp_path)
    worker = psutil.Process(int(eventually(lambda: supervisor.logged("pid "))["worker"]))
    processes = [worker, *worker.children()]
    assert len(processes) == 2
    supervisor.stop(grace_s=0.1)
    assert not survivors(processes)


def test_the_daemon_of_a_dead_child_is_ended(supervisor, tmp_path):
    supervisor.start("worker", [sys.executable, "-c", DAEMONISE], env=os.environ, cwd=tmp_path)
    daemon = psutil.Process(int(eventually(supervisor.exited)["worker"]))
    assert survivors([daemon])
    supervisor.stop()
    assert not survivors([daemon])


def test_a_stranger_with_a_recorded_pid_is_spared(state_dir, tmp_path):
    record = state_dir / "processes.json"
    with Supervisor(state_dir, print) as supervisor:
        shell(supervisor, "exec sleep 300", tmp_path)
        saved = json.loads(record.read_text())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        saved["children"][0]["pid"] = stranger.pid
        record.write_text(json.dumps(saved))
        with Supervisor(state_dir, print):
            assert stranger.poll() is None
            assert not record.exists()


def test_a_missing_program_is_named(supervisor, tmp_path):
    with pytest.raises(ConfigError, match="cannot run no-such-program"):
        supervisor.start("worker", ["no-such-program"], env={}, cwd=tmp_path)
