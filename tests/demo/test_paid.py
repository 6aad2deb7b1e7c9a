"""The flags, as far as they are read before anything starts."""

import pytest
from click.testing import CliRunner

from tests.demo.support import paid_flags
from tests.support.cluster import clean_environment, run_cli
from tests.support.model_server import ModelServer
from tierline.cli.operations.demo import demo as demo_command


def demo(folder, *flags, **env):
    return run_cli("demo", "--dir", folder, *flags, cwd=folder.parent, env=clean_environment(**env))


def test_a_missing_key_is_one_line(folder):
    with ModelServer() as server:
        done = demo(folder, *paid_flags(server), DEMO_KEY="")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "Error: DEMO_KEY is not set; export the API's key in it\n"


@pytest.mark.parametrize("flags", [["--paid-model=scripted"], ["--price", 2, 8]])
def test_a_paid_model_needs_its_price(folder, flags):
    with ModelServer() as server:
        done = demo(folder, *flags, f"--base-url={server.base_url}")
    assert done.returncode == 1
    assert "--paid-model and --price go together" in done.stderr


@pytest.mark.parametrize(
    ("flags", "limits"),
    [
        ([], (None, 150)),
        (["--tickets=3"], (3, 0)),
        (["--tickets=3", "--stream=90"], (3, 90)),
        (["--stream=0"], (None, 0)),
    ],
)
def test_a_short_run_has_no_stream_unless_asked(monkeypatch, flags, limits):
    calls = []
    monkeypatch.setattr("tierline.demo.run.run_demo", lambda *arguments: calls.append(arguments))
    assert CliRunner().invoke(demo_command, flags).exit_code == 0
    assert [call[1:] for call in calls] == [(None, *limits)]
