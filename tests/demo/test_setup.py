import sys

import pytest

from tierline import ConfigError
from tierline.base.state_dir import project_lock
from tierline.demo import messages
from tierline.demo.setup import PaidApi, threads_for_each_model, write_project
from tierline.local.fetching import fetch_models
from tierline.project.project import Project


def test_edits_are_kept_but_a_paid_api_is_not(folder):
    write_project(folder, PaidApi("big", (2, 8), "https://llm.example.com/v1", "KEY", 1), 8001)
    (folder / "tiered.yaml").write_text("edited")
    frontier = Project(write_project(folder, None, 8002)).config.tiers["frontier"]
    assert (frontier.base_url, frontier.api_key_env) == ("http://127.0.0.1:8002/v1", None)
    assert (folder / "tiered.yaml").read_text() == "edited"


def test_another_project_is_left_alone(folder):
    folder.mkdir()
    (folder / "tierline.yaml").write_text("mine")
    with pytest.raises(ConfigError, match="is not the demo's"):
        write_project(folder, None, 8001)
    assert [(file.name, file.read_text()) for file in folder.iterdir()] == [
        ("tierline.yaml", "mine")
    ]


def test_a_running_demo_keeps_its_config(folder):
    config_path = write_project(folder, None, 8001)
    with project_lock(folder / ".tierline"), pytest.raises(ConfigError, match="running"):
        write_project(folder, None, 8002)
    assert ":8001/" in config_path.read_text()


def test_it_says_what_is_make_believe():
    assert "frontier  a stand-in" in messages.introduction(None)
    assert "is a small stand-in, and the prices are examples" in messages.caveats(None)


def test_a_model_that_cannot_be_fetched_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"^model '.*missing.gguf' not found"):
        fetch_models(write_project(tmp_path, None, 8000), str(tmp_path / "missing.gguf"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux confines a process to cores")
@pytest.mark.parametrize(("cores", "asked", "threads"), [(2, "", 2), (64, "", 4), (8, "1", 1)])
def test_models_get_the_cores_that_may_be_used(monkeypatch, cores, asked, threads):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(cores)))
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert threads_for_each_model() == threads
