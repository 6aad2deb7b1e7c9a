"""Remote tools, images and redaction: what may leave, and what it costs."""

import json
from decimal import Decimal
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import eventually
from tierline.local.processes import is_alive

STRAY_FLOWS = (Path(__file__).parents[1] / "support" / "stray_flows.py").read_text()
AS_IT_LOADS = """
if multiprocessing.current_process().name == "MainProcess" and "-c" not in sys.argv:
    book(__file__ + ".loaded")
    _early = _start_process("fork")
    WAYS["early process"] = lambda *call: _ask(_early, *call)
"""


@pytest.fixture(scope="module")
def cluster(start_cluster, module_model_server):
    tiers = {
        "cheap": module_model_server.tier(model="cheap", region="eu"),
        "strong": module_model_server.tier(model="strong", images=True),
    }
    return start_cluster(
        tiers=tiers,
        redactions=[{"of": "pii", "to": "public"}],
        workflows=["flows", "long_flows", "stray_flows"],
        files={"stray_flows.py": STRAY_FLOWS + AS_IT_LOADS},
        evals={"strays": {"workflow": "stray", "file": "strays.jsonl", "concurrency": 8}},
    )


def test_a_remote_tool_is_a_hop_and_reports_its_own_fee(cluster):
    task = cluster.run("use_tool", {"tool": "search", "argument": "x"})
    [charge] = cluster.charges(task["id"])
    assert (charge["basis"], charge["cost_usd"], charge["region"]) == (
        "reported",
        Decimal("0.004"),
        "us",
    )
    times = task["latency"]
    assert (times["hops"], times["tool_ms"]) == (1, 50)
    assert times["network_ms"] >= 150


def test_a_variable_fee_holds_its_most(cluster):
    task = cluster.run("use_tool", {"tool": "search", "argument": "x"}, budget_usd="0.009")
    assert task["error"].startswith("BudgetExceeded")


def test_a_remote_tool_gets_no_data_from_another_region(cluster):
    task = cluster.run("use_tool", {"tool": "search", "argument": "x"}, data_class="pii")
    assert task["output"] == "search was not called: pii data may not go to region us"
    assert not cluster.charges(task["id"])


def test_a_tool_is_retried_after_an_error_and_a_timeout_with_one_key(cluster):
    task = cluster.run("use_tool", {"tool": "flaky", "argument": "flaky.runs"})
    assert task["output"] == 3
    assert [attempt["problem"] for attempt in task["steps"][0]["attempts"]] == [
        "raised ConnectionError: reset",
        "timed out after 0.3 s",
        None,
    ]
    assert len(set((cluster.folder / "flaky.runs").read_text().split())) == 1
    assert task["cost_usd"] == "0.003"


def test_an_image_goes_only_to_a_tier_that_takes_it(cluster, server):
    # Held by its bytes, this image would cost ten times the budget.
    task = cluster.run("look", {}, budget_usd="0.05")
    [request] = server.requests
    text, photo = request["messages"][0]["content"]
    assert (request["model"], text) == ("strong", {"type": "text", "text": "What is this?"})
    assert photo["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert "takes no images" in task["steps"][0]["passed_over"]["cheap"]


def test_redacted_text_goes_further_for_one_step_and_is_logged(cluster, server):
    task = cluster.run("redact", {"as": "public"})
    assert [request["model"] for request in server.requests] == ["strong", "cheap"]
    [event] = [e for e in cluster.client.task(task["id"]).events() if e["type"] == "redacted"]
    assert (event["step"], event["of"], event["to"]) == ("summarise", ["pii"], "public")
    assert "redacted from pii to public" in cluster.cli("show", task["id"]).stdout


@pytest.mark.parametrize(("lower", "submitted"), [("export", None), ("public", "export")])
def test_a_redaction_that_the_config_does_not_allow_sends_nothing(
    cluster, server, lower, submitted
):
    task = cluster.run("redact", {"as": lower}, data_class=submitted)
    assert "under `redactions`" in task["error"]
    assert not server.requests


@pytest.mark.parametrize("way", ["queue", "early process"])
def test_a_runner_refuses_as_step_where_it_cannot_be_journalled(cluster, tmp_path, way):
    task = cluster.run("stray", {"way": way, "tool": "book", "path": str(tmp_path / "booked")})
    assert "tool 'book' was called without its task" in (task["error"] or task["output"])
    assert not (tmp_path / "booked").exists()


def test_no_way_leads_an_eval_to_a_real_tool_and_production_goes_on_beside_it(cluster, tmp_path):
    def job(way, name):
        return {"way": way, "tool": "refund", "path": str(tmp_path / name)}

    ways = ["queue", "early process", "fork", "spawn", "bare command", "task", "later"]
    cases = [job(way, way) | {"expected": "acted"} for way in ways]
    cluster.write("strays.jsonl", "\n".join(map(json.dumps, cases)))
    cluster.start("eval", "eval", "--json")
    ended = "SELECT 1 FROM tierline.tasks WHERE input::text ~ 'later' AND finished_at IS NOT NULL"
    eventually(lambda: cluster.sql(ended))
    (tmp_path / "later.go").touch()
    said = tmp_path / "later.said"
    assert "an eval does not run" in eventually(lambda: said.exists() and said.read_text())
    assert "tierline_runners 1.0" in cluster.http.get("/metrics").text
    for way in ways[:3]:
        assert cluster.run("stray", job(way, f"real {way}"))["output"] == "acted"
    cluster.processes.pop("eval").wait()
    [report] = json.loads(cluster.log("eval")[cluster.log("eval").index("{") :])["runs"]
    assert all("an eval does not run" in case["why"] for case in report["results"][:-1])
    assert [way for way in ways if (tmp_path / way).exists()] == []

    family = psutil.Process(cluster.processes["runner"].pid).children(recursive=True)
    cluster.kill("runner")
    eventually(lambda: not any(map(is_alive, family)))
