"""The templates and the manual's example pass their own tests."""

import subprocess
import sys

import pytest
import yaml

from tests.support import manual
from tests.support.cluster import run_cli
from tierline.engines.registry import ConfigFile
from tierline_policies.routing.policy import Policy


def assert_tests_pass(folder):
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


@pytest.mark.parametrize("name", ["triage", "support", "contract", "lead"])
def test_a_template_is_configured_for_its_workflow_and_passes_its_tests(projects, name):
    folder = projects[name]
    config = ConfigFile.model_validate(yaml.safe_load((folder / "tierline.yaml").read_text()))
    policy = Policy.model_validate(yaml.safe_load((folder / "policy.yaml").read_text()))
    assert (list(config.workflows), policy.name) == ([name], name)
    assert_tests_pass(folder)


def test_the_teams_agent_knows_nothing_of_tierline(projects):
    assert "tierline" not in (projects["lead"] / "qualifier.py").read_text().lower()


def test_an_unknown_template_is_told_the_known_ones(tmp_path):
    done = run_cli("init", "--template", "common", cwd=tmp_path)
    assert done.returncode != 0
    assert "contract" in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_manuals_existing_agent_passes_its_test(tmp_path):
    blocks = manual.blocks("product/existing-agents", "python", "Run it inside a workflow")
    (tmp_path / "test_example.py").write_text("\n\n".join(blocks))
    assert_tests_pass(tmp_path)
