"""compose.yaml's services as plain processes, and KEDA's queries put to their Prometheus.

The tests share one stack, and each takes it up where the last left it.
"""

import math
import shutil
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import httpx2
import pytest
import yaml

from tests.compose.stand_in import FOLDER, SERVICES, WHY_NOT_APART, StandIn
from tests.support.cluster import (
    KEY,
    SMALL_MODEL,
    eventually,
    free_port,
    local_tier,
    run_cli,
    throwaway_servers,
)
from tests.support.conda_programs import conda_program
from tests.support.model_server import PRICE
from tierline import Client
from tierline.db.broker import Broker
from tierline_workers.convert.files import resolve_model

THREADS = 2
RUNNERS = range(1, SERVICES["runner"]["deploy"]["replicas"] + 1)
BACKLOG = 25
WORKFLOWS = """
from typing import Literal
from tierline import workflow

@workflow
def pick(run, text: str):
    return run.ask("pick", text, output=Literal["yes", "no"], max_output_tokens=10)

@workflow
def wake(run, text: str):
    return run.ask("wake", text, max_output_tokens=10)
"""
RULES = [{"when": {"step": "wake"}, "route": ["cold"]}, {"route": ["local"]}]
TRIGGERS = {
    trigger["name"]: trigger["metadata"]
    for scaler in yaml.safe_load_all((FOLDER / "keda" / "scaling.yaml").read_text())
    for trigger in scaler["spec"]["triggers"]
}


@pytest.fixture(scope="module")
def docker(tmp_path_factory):
    project = tmp_path_factory.mktemp("docker") / "project"
    project.mkdir()
    tier = local_tier(model=str(resolve_model(SMALL_MODEL, base_dir=project)), context_tokens=256)
    paid = {"engine": "openai", "model": "unused", "base_url": f"http://127.0.0.1:{free_port()}/v1"}
    paid |= {"api_key_env": "OPENAI_API_KEY", "region": "us", "price": PRICE}
    config = {
        "workflows": ["flows"],
        # No worker ever serves `cold`. Only runners have the key of `paid`.
        "tiers": {"local": tier, "cold": tier | {"retries": 0}, "paid": paid},
        "runner": {"threads": THREADS},
    }
    (project / "tierline.yaml").write_text(yaml.safe_dump(config))
    (project / "policy.yaml").write_text(yaml.safe_dump({"name": "test", "rules": RULES}))
    (project / "flows.py").write_text(WORKFLOWS)
    state = project.parent / "servers" / ".tierline"
    with throwaway_servers(state) as servers, ExitStack() as cleanup:
        docker = StandIn(servers, project, cleanup)
        docker.broker = Broker(servers.broker_url)
        docker.client = cleanup.enter_context(Client(f"http://127.0.0.1:{docker.api_port}", KEY))
        assert docker.start("migrate").wait() == 0
        assert not docker.is_healthy("api")
        docker.start("api")
        yield docker


@pytest.fixture(scope="module")
def prometheus(docker, tmp_path_factory):
    docker.start_prometheus(conda_program("prometheus", tmp_path_factory.mktemp("prometheus")))
    address = f"http://127.0.0.1:{docker.prometheus_port}/api/v1"
    with httpx2.Client(base_url=address, trust_env=False) as http:
        yield http


def await_health(docker, service, replica=1):
    def is_healthy():
        assert docker.processes[f"{service}-{replica}"].poll() is None
        return docker.is_healthy(service, replica)

    eventually(is_healthy, timeout_s=120)


def query(prometheus, expression):
    with suppress(httpx2.ConnectError):
        answer = prometheus.get("/query", params={"query": expression})
        if answer.status_code != 503:
            return [float(series["value"][1]) for series in answer.json()["data"]["result"]]
    return None


def await_trigger(prometheus, name, value, tier="local"):
    """The replicas that it asks for. KEDA takes only a result of one element."""
    expression = TRIGGERS[name]["query"].replace('"local"', f'"{tier}"')
    eventually(lambda: query(prometheus, expression) == [value])
    return math.ceil(value / float(TRIGGERS[name]["threshold"]))


def test_keda_sees_a_known_backlog_and_a_call_to_an_empty_pool(docker, prometheus):
    await_health(docker, "api")
    unserved = docker.client.submit("wake", "Anyone there?")
    tasks = [docker.client.submit("pick", "Is water wet?") for _ in range(BACKLOG - 1)]
    assert await_trigger(prometheus, "tasks", BACKLOG) == 2
    assert await_trigger(prometheus, "depth", 0) == await_trigger(prometheus, "called", 0) == 0

    # A worker that takes nothing, so that calls wait for as long as the test needs.
    docker.broker.join_pool("local", "stuck", 600)
    for replica in RUNNERS:
        docker.start("runner", replica)
    assert unserved.wait(60)["state"] == "failed"
    assert await_trigger(prometheus, "called", 1, tier="cold") == 1
    assert await_trigger(prometheus, "depth", 0, tier="cold") == 0
    assert await_trigger(prometheus, "depth", THREADS * len(RUNNERS)) == 2
    assert await_trigger(prometheus, "tasks", len(tasks)) == 1

    docker.start("local")
    assert {task.result(120) for task in tasks} <= {"yes", "no"}
    docker.broker.leave_pool("local", "stuck")
    assert await_trigger(prometheus, "tasks", 0) == await_trigger(prometheus, "depth", 0) == 0
    assert await_trigger(prometheus, "called", 1) == 1


def test_prometheus_scrapes_with_the_key_and_has_the_alerts(docker, prometheus):
    eventually(lambda: query(prometheus, "up") == [1, 1])
    [group] = prometheus.get("/rules").json()["data"]["groups"]
    assert "TierlineNoRunner" in [rule["name"] for rule in group["rules"]]
    assert not shutil.which("wget") or docker.is_healthy("prometheus")


def test_the_services_are_healthy_and_run_a_task(docker):
    containers = [("api", 1), ("local", 1), *(("runner", replica) for replica in RUNNERS)]
    for service, replica in containers:
        if f"{service}-{replica}" not in docker.processes:
            docker.start(service, replica)
    for service, replica in containers:
        await_health(docker, service, replica)
    arguments = ("submit", "pick", '"Is water wet?"', "--wait")
    result = run_cli(*arguments, cwd=docker.project, env=docker.environment("api"))
    assert result.stdout.strip() in ('"yes"', '"no"'), result.stderr
    report = run_cli("report", cwd=docker.project, env=docker.environment("api"))
    assert (report.returncode, "pick" in report.stdout) == (0, True), report.stderr


@pytest.mark.skipif(bool(WHY_NOT_APART), reason=str(WHY_NOT_APART))
@pytest.mark.parametrize("service", ["runner", "local"])
def test_a_live_peer_does_not_make_a_container_healthy(docker, service):
    assert docker.is_healthy(service)
    checked = docker.check_health(service, replica=9)
    assert checked.returncode == 1
    assert f"@{service}-9" in checked.stderr


def test_workers_stop_on_sigterm_and_the_api_stays_healthy(docker):
    workers = [docker.processes[name] for name in ("local-1", *(f"runner-{n}" for n in RUNNERS))]
    for worker in workers:
        worker.terminate()
    assert {worker.wait(60) for worker in workers} == {0}
    health = {service: docker.is_healthy(service) for service in ("runner", "local", "api")}
    assert health == {"runner": False, "local": False, "api": True}


def test_with_no_api_keda_gets_no_figure_and_not_a_zero(docker, prometheus):
    docker.processes["api-1"].terminate()
    for name in ("tasks", "depth"):
        eventually(lambda: query(prometheus, TRIGGERS[name]["query"]) == [])  # noqa: B023
    assert {trigger["ignoreNullValues"] for trigger in TRIGGERS.values()} == {"false"}


def test_vllms_check_follows_its_health_route(docker):
    statuses = [503, 200]

    class Health(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0) if self.path == "/health" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", docker.vllm_port), Health) as server:
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        seen = [docker.is_healthy("vllm"), docker.is_healthy("vllm")]
        server.shutdown()
    assert seen == [False, True]
