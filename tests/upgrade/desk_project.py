"""The project of the kept dumps: its config, policy and scripted models."""

import json
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.learning_rig import LEARNED
from tests.support.model_server import Answer, last_text

RULES = [
    {
        "when": {"step": "classify"},
        "route": ["learned", "strong"],
        "floor": {"min_accuracy": 0.7, "audit": {"share": 0}},
    },
    {"when": {"step": "greet"}, "route": ["gpu"]},
    {"route": ["cheap", "strong"], "repairs": 0},
]
_CHEAP_PRICE = {"input_usd_per_mtok": "0.1", "output_usd_per_mtok": "0.4"}


def respond(request):
    text = last_text(request)
    if "response_format" in request:
        return json.dumps({"value": "billing" if "charged" in json.dumps(request) else "delivery"})
    if request.get("tools") and request["messages"][-1]["role"] == "user":
        return Answer(calls=[("find_order", {"order_id": "7"})])
    if request.get("tools"):
        return f"It has shipped. ({request['messages'][0]['content']})"
    is_rude = "late" in text and request["model"] == "cheap"
    return "A rude answer." if is_rude else Answer("It is on its way.", work_s=0.005)


def desk_cluster(servers, folder, models, **more):
    config = {
        "workflows": ["desk"],
        "timezone": "Europe/Berlin",
        "tiers": {
            "learned": LEARNED,
            "cheap": models.tier(model="cheap", price=_CHEAP_PRICE),
            "strong": models.tier(model="strong"),
            "gpu": models.tier(model="own", price={"usd_per_hour": 2}),
        },
        "baseline_tier": "strong",
        "human_usd_per_hour": 30,
        "budgets": [{"per": "month", "usd": 50}, {"tenant": "acme", "per": "day", "usd": 5}],
    }
    files = {"desk.py": Path(__file__).parent / "project" / "desk.py"}
    return Cluster(servers, folder, config | more, RULES, files)
