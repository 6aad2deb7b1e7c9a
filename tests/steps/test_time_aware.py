"""Routing by measured speed, with real delay on loopback. Only the choices made are asserted."""

import time

import pytest

from tests.support.cluster import local_tier
from tests.support.model_server import Answer, last_text

pytestmark = pytest.mark.alone
RULES = [
    {"when": {"step": "link"}, "route": ["far", "near"]},
    {"when": {"step": "essay"}, "route": ["near", "far"]},
    {"route": ["far", "local"]},
]


@pytest.fixture(scope="module")
def cluster(start_cluster, module_model_server):
    tiers = {name: module_model_server.tier(model=name) for name in ("near", "far")}
    return start_cluster(rules=RULES, tiers=tiers | {"local": local_tier()})


@pytest.fixture(autouse=True)
def a_slow_near_model_and_a_fast_far_one(server):
    def respond(request):
        text = "A word. " * (240 if "length" in last_text(request) else 1)
        if request["model"] == "near":
            return Answer(text, drip_s=0.04)
        return Answer(text, delay_s=0.8)

    server.respond = respond


def tiers_of(cluster, workflow):
    # Measurements are read at most once a second.
    time.sleep(1.1)
    task = cluster.run(workflow, {})
    return [step["tier"] for step in task["steps"]], task["steps"][0]


def test_a_near_cpu_beats_a_far_gpu_on_small_chained_steps(cluster):
    # With no history, nothing says that four more steps will follow.
    assert tiers_of(cluster, "chain")[0][0] == "far"
    tiers, first = tiers_of(cluster, "chain")
    assert tiers[:2] == ["near", "near"]
    assert "the task would need" in first["passed_over"]["far"]


def test_a_near_cpu_loses_to_a_far_gpu_on_a_long_step(cluster):
    tiers_of(cluster, "essay")
    tiers, first = tiers_of(cluster, "essay")
    assert tiers == ["far"]
    assert "the task would need" in first["passed_over"]["near"]


def test_a_task_out_of_hops_goes_local(cluster):
    task = cluster.run("few_hops", {})
    assert [step["attempts"][0]["tier"] for step in task["steps"]] == ["far", "far", "local"]
