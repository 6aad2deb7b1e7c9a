"""Real agent runs, replayed turn by turn. tests/ledger shows the same on our own data."""

import json

import pytest

from tests.support.model_server import Answer, last_text

REPLAY = """
from tierline import Run, workflow


@workflow
def replay(run: Run, turns: list[str]) -> None:
    for turn in turns:
        run.ask("agent", turn)
"""


@pytest.fixture(scope="module")
def cluster(start_cluster):
    return start_cluster(workflows=["replay"], files={"replay.py": REPLAY})


@pytest.mark.parametrize(
    ("domain", "figures"), [("airline", (20, 10, "0.783268")), ("retail", (40, 34, "1.888618"))]
)
def test_real_runs_give_their_known_figures(cluster, server, public_data, domain, figures):
    runs = json.loads((public_data / "tau2" / f"gpt-4.1_{domain}.json").read_text())["simulations"]
    turns = {
        run["id"]: {
            f"{run['id']} {message['turn_idx']}": message
            for message in run["messages"]
            if message["role"] == "assistant" and message["usage"]
        }
        for run in runs
    }

    def as_recorded(request):
        message = turns[last_text(request).split()[0]][last_text(request)]
        return Answer(
            message["content"] or "A tool call.",
            input_tokens=message["usage"]["prompt_tokens"],
            output_tokens=message["usage"]["completion_tokens"],
            reported_usd=message["cost"],
        )

    server.respond = as_recorded
    handles = [
        cluster.client.submit("replay", list(asked), key=key, feature=domain)
        for key, asked in turns.items()
    ]
    assert {handle.wait(90, steps=False)["state"] for handle in handles} == {"completed"}
    events = {
        run["id"]: "Resolved" if run["reward_info"]["reward"] else "Unresolved" for run in runs
    }
    cluster.write("desk.csv", "Key;Event\n" + "".join(f"{k};{e}\n" for k, e in events.items()))
    assert cluster.cli("outcomes", "import", "desk.csv").returncode == 0

    total = json.loads(cluster.cli("report", "--json", "--feature", domain).stdout)["total"]
    assert (total["tasks"], total["resolved"], total["cost_usd"]) == figures
    assert cluster.value("SELECT array_agg(DISTINCT basis) FROM finance.charges") == ["reported"]
