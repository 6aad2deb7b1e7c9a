"""Follows the tutorial, with a scripted server in place of both of its models."""

import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.support import manual
from tests.support.cluster import TIERLINE, clean_environment
from tests.support.model_server import ModelServer
from tierline.local.servers import discard


def respond(request):
    return '{"value": "delivery"}' if "response_format" in request else "It is on its way to you."


@contextmanager
def running(command, folder, env):
    up = subprocess.Popen(
        [*TIERLINE, *shlex.split(command)[1:], "--port", "0"],
        cwd=folder,
        env=env,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        assert any(line.startswith("Dashboard: ") for line in up.stdout)
        yield
    finally:
        up.terminate()
        up.communicate(timeout=60)


@pytest.fixture
def desk(tmp_path):
    yield tmp_path / "desk"
    discard(tmp_path / "desk" / ".tierline")


def test_its_commands_do_what_it_says(desk, tmp_path):
    start, task, file, outcome, stand_in, policy, _ = manual.blocks("tutorial", "sh")
    frontier, tiered = manual.blocks("tutorial", "yaml")
    *init, up = start.splitlines()
    env = clean_environment()
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"

    def run(script, folder=desk):
        done = subprocess.run(["bash", "-euc", script], cwd=folder, env=env, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return " ".join(done.stdout.decode().split())

    def set_tier(name, tier):
        config = yaml.safe_load((desk / "tierline.yaml").read_text())
        config["tiers"][name] = tier
        (desk / "tierline.yaml").write_text(yaml.safe_dump(config))

    run("\n".join(init), tmp_path)
    run(f"{stand_in.strip()} --help")
    with ModelServer(respond) as server:
        set_tier("local", server.tier(price={"usd_per_hour": 0.08}))
        with running(up, desk, env):
            assert "order_status tool ok" in run(task)
            assert "3 resolved" in run(file)
            assert "4 4 $1.00 $0.25 25.0% 0.0%" in run(outcome)
        tier = yaml.safe_load(frontier)["tiers"]["frontier"]
        set_tier("frontier", tier | {"base_url": server.base_url})
        (desk / "tiered.yaml").write_text(tiered)
        with running(up, desk, env):
            assert "total 7 7" in run(policy)
        assert [request["model"] for request in server.requests].count("stand-in") == 3
