"""`tierline init` and `tierline up`, as a newcomer uses them."""

import json
import signal
import subprocess
from contextlib import suppress

import httpx2
import psutil
import pytest

from tests.support.cluster import SMALL_MODEL, TIERLINE, clean_environment, eventually, run_cli
from tierline.local.servers import discard


@pytest.fixture
def project(tmp_path):
    (tmp_path / "closed").mkdir(mode=0o700)
    folder = tmp_path / "closed" / ("a deep folder " * 8).strip() / "my project"
    assert run_cli("init", folder, cwd=tmp_path).returncode == 0
    config = folder / "tierline.yaml"
    config.write_text(
        config.read_text().replace("HuggingFaceTB/SmolLM2-360M-Instruct", SMALL_MODEL)
    )
    yield folder
    discard(folder / ".tierline")


@pytest.fixture
def start_up(project):
    started = []

    def start():
        up = subprocess.Popen(
            [*TIERLINE, "up", "--port", "0"],
            cwd=project,
            env=clean_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        started.append(up)
        said = []
        for line in up.stdout:
            said.append(line)
            if line.startswith("Dashboard: "):
                with httpx2.Client(follow_redirects=True) as browser:
                    assert "Sign out" in browser.get(line.split()[1]).text
                return up
        pytest.fail("".join(said))

    yield start
    for up in started:
        up.terminate()
        up.communicate(timeout=60)


def descendants(up):
    return psutil.Process(up.pid).children(recursive=True)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_new_project_runs_and_its_data_outlives_ctrl_c_and_kill(project, start_up):
    def cli(*arguments):
        done = run_cli(*arguments, cwd=project)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def total():
        return json.loads(cli("report", "--json"))["total"]

    assert "not running" in cli("doctor")
    up = start_up()
    assert "3 completed" in cli("submit", "triage", "--file", "tickets.csv", "--wait")
    first_total = total()
    settings = dict(line.split("=", 1) for line in cli("env").splitlines())
    assert settings["TIERLINE_DATABASE_URL"].startswith("postgresql://")
    assert "tasks can run" in cli("doctor")
    assert "already running" in run_cli("up", "--port", "0", cwd=project).stderr

    processes = descendants(up)
    up.send_signal(signal.SIGINT)
    assert up.wait(60) == 0
    assert not [process for process in processes if is_alive(process)]
    assert "start it (`tierline up`)" in run_cli("report", cwd=project).stderr

    up = start_up()
    assert total() == first_total
    processes = descendants(up)
    up.kill()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()

    up = start_up()
    assert total() == first_total
    [runner] = [p for p in descendants(up) if is_alive(p) and "runner" in p.cmdline()]
    runner.kill()
    eventually(lambda: not is_alive(runner))
    assert "topic" in cli("submit", "triage", '{"text": "Where is my parcel?"}', "--wait")
    assert (project.parents[1].stat().st_mode & 0o777) == 0o700


def test_init_overwrites_nothing(project):
    (project / "triage.py").write_text("mine")
    again = run_cli("init", cwd=project)
    assert again.returncode == 1
    assert "is already there" in again.stderr
    assert (project / "triage.py").read_text() == "mine"
