"""A real small model plans an agent's first turn, and another tier finishes the conversation."""

import json

from tests.support.cluster import local_tier


def test_a_local_models_tool_call_fits_the_schema_and_the_next_tier_sees_it(start_cluster, server):
    tiers = {
        "local": local_tier(model="HuggingFaceTB/SmolLM2-360M-Instruct"),
        "strong": server.tier(),
    }
    rules = [{"when": {"turn": {"max": 1}}, "route": ["local"]}, {"route": ["strong"]}]
    cluster = start_cluster(rules=rules, tiers=tiers)
    task = cluster.run("assist", {"text": "Please look up my order A17."})
    assert [(step["path"], step["tier"]) for step in task["steps"]] == [
        ("assist", "local"),
        ("assist/find_order", None),
        ("assist", "strong"),
    ]
    _, planned, told = server.requests[0]["messages"]
    [call] = planned["tool_calls"]
    assert list(json.loads(call["function"]["arguments"])) == ["order_id"]
    assert told["tool_call_id"] == call["id"]
