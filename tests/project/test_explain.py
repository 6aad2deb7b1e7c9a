import json


def test_every_earlier_rule_and_every_tier_has_its_reason(desk):
    desk.configure(
        tiers={
            "local": desk.tier("onprem", context_tokens=1000),
            "gpu": desk.tier("onprem"),
            "spare": desk.tier("onprem"),
            "idle": desk.tier("onprem"),
            "frontier": desk.tier("us"),
        },
        residency={"pii": ["onprem"]},
        default_data_class="pii",
    )
    desk.policy(
        "policy.yaml",
        {"when": {"step": "a", "queue_depth": {"gpu": {"max": 2}}}, "route": "idle"},
        {"route": ["local", "gpu", "frontier"], "fallback": {"gpu": "spare"}},
    )
    facts = ["step=a", "queue_depth.gpu=3", "input_tokens=5000"]
    case = json.loads(desk.run("policy", "explain", *facts, "--json"))
    assert (case["rule"], case["route"]) == (2, ["gpu"])
    assert case["earlier_rules"] == [{"rule": 1, "reason": "gpu's queue_depth 3 is not at most 2"}]
    assert "context" in case["tiers"].pop("local")
    assert case["tiers"] == {
        "gpu": "tried first",
        "spare": "is a fallback for gpu",
        "idle": "passed over: it is not on rule 2's route",
        "frontier": "passed over: pii data may not go to region us",
    }
    assert "this is the config's policy" in desk.run("policy", "explain", *facts)


def test_given_facts_go_to_the_version_in_force(desk, database):
    desk.run("policy", "apply", "all-frontier")
    assert "frontier: tried first" in desk.run("policy", "explain")
    assert "local: tried first" in desk.run("policy", "explain", "--policy", "policy.yaml")
