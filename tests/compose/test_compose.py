"""What the files in compose/ say. test_services.py runs it."""

import json
import re
import subprocess

import pytest
import yaml

from tests.compose.stand_in import COMPOSE, DOCKERFILE, FOLDER, ROOT, SERVICES, USER
from tests.support import manual
from tests.support.cluster import clean_environment
from tests.support.conda_programs import conda_program
from tierline.config.model import RunnerSettings
from tierline.config.tier import Tier
from tierline.engines.registry import ConfigFile

SECRETS = ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "TIERLINE_ADMIN_KEY")
ALWAYS = {"postgres", "redis", "migrate", "api", "runner", "local"}


@pytest.fixture(scope="module")
def compose_config(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("compose")
    program = conda_program("docker-compose", scratch)

    def run(*profiles, without=None):
        env = clean_environment(TIERLINE_PROJECT=str(scratch), **dict.fromkeys(SECRETS, "abc"))
        env.pop(without, None)
        flags = [f"--profile={profile}" for profile in profiles]
        command = [program, "-f", FOLDER / "compose.yaml", *flags, "config", "--format", "json"]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("profiles", "added"),
    [
        ([], set()),
        (["gpu"], {"vllm"}),
        (["monitoring"], {"prometheus"}),
        (["gpu", "monitoring"], SERVICES.keys() - ALWAYS),
    ],
)
def test_compose_accepts_each_profile(compose_config, profiles, added):
    done = compose_config(*profiles)
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    assert services.keys() == ALWAYS | added
    assert {name for name in services if "healthcheck" not in services[name]} == {"migrate"}
    for service in services.values():
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
        for volume in service.get("volumes", []):
            assert volume["type"] == "volume" or (FOLDER / volume["source"]).exists()


@pytest.mark.parametrize("variable", [*SECRETS, "TIERLINE_PROJECT"])
def test_a_missing_variable_is_named(compose_config, variable):
    done = compose_config(without=variable)
    assert done.returncode != 0
    assert f"{variable} is missing a value: set it to" in done.stderr


def test_no_variable_has_a_default():
    uses = re.findall(r"\$\{(\w+)(:\?)?", COMPOSE)
    assert set(SECRETS) <= dict(uses).keys()
    assert [name for name, is_required in uses if not is_required] == []


def test_only_the_api_and_prometheus_are_published():
    assert {name for name in SERVICES if "ports" in SERVICES[name]} == {"api", "prometheus"}


def test_the_image_is_not_roots_and_its_context_holds_all_that_it_copies():
    assert f"useradd --uid {USER} " in DOCKERFILE
    copies = re.findall(r"^COPY (?!--from)(?:--\S+ )?(.*) \S+$", DOCKERFILE, re.MULTILINE)
    sources = set(" ".join(copies).split())
    assert sources == set(re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert [source for source in sources if not (ROOT / source).exists()] == []
    assert "compose/healthcheck.py /opt/healthcheck.py" in DOCKERFILE


def test_both_prometheus_configs_differ_only_in_address_and_key():
    plain, in_compose = (
        yaml.safe_load((FOLDER / "prometheus" / name).read_text())
        for name in ("prometheus.yaml", "in-compose.yaml")
    )
    for config in (plain, in_compose):
        del config["scrape_configs"][0]["authorization"]
        del config["scrape_configs"][0]["static_configs"]
    assert plain == in_compose


def test_the_manuals_gpu_tier_is_the_one_that_the_profile_serves():
    [example] = manual.blocks("operators/deployment", "yaml")
    tier = ConfigFile.model_validate(yaml.safe_load(example)).tiers["gpu"]
    model, *flags = SERVICES["vllm"]["command"]
    assert (tier.model, tier.base_url) == (model, "http://vllm:8000/v1")
    assert f"--max-model-len={tier.context_tokens}" in flags


def test_kubernetes_runs_what_compose_does_and_both_leave_time_to_drain():
    deployments = list(yaml.safe_load_all((FOLDER / "keda" / "workers.yaml").read_text()))
    scalers = list(yaml.safe_load_all((FOLDER / "keda" / "scaling.yaml").read_text()))
    longest_step_s = max(Tier.model_fields["timeout"].default, RunnerSettings().step_timeout)
    for name, deployment, scaler in zip(("runner", "local"), deployments, scalers, strict=True):
        assert scaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
        pod, service = deployment["spec"]["template"]["spec"], SERVICES[name]
        [container] = pod["containers"]
        assert container["command"] == service["command"]
        assert container["readinessProbe"]["exec"]["command"] == service["healthcheck"]["test"][1:]
        assert pod["terminationGracePeriodSeconds"] > longest_step_s
        assert service["stop_grace_period"] == f"{pod['terminationGracePeriodSeconds']}s"
    [tasks] = scalers[0]["spec"]["triggers"]
    assert float(tasks["metadata"]["threshold"]) == RunnerSettings().threads * 3 / 4
