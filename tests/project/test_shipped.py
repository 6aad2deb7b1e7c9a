import json

import pytest

from tierline.config.shipped import SHIPPED
from tierline.project.project import Project
from tierline_policies.lint.given_facts import facts_from
from tierline_policies.routing.decision import decide
from tierline_policies.routing.facts import TierFacts

CPU, AWAY, STRONG = ["local", "gpu", "frontier"], ["gpu", "frontier"], ["frontier"]
SMALL = {"input_tokens": 8000, "max_output_tokens": 150, "queue_depth.local": 10, "checked": True}


def configure(desk, policy, has_gpu):
    names = ["local", "frontier", "gpu"][: 2 + has_gpu]
    desk.configure(policy=policy, tiers={name: desk.tier("us") for name in names})
    return dict.fromkeys(names, TierFacts())


@pytest.mark.parametrize("has_gpu", [False, True])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, CPU),
        ({"checked": False}, STRONG),
        ({"checked": False, "kind": "classify", "max_output_tokens": 20}, STRONG),
        ({"checked": False, "input_tokens": 16000}, STRONG),
        ({"input_tokens": 15999}, CPU),
        ({"input_tokens": 16000}, AWAY),
        ({"max_output_tokens": 299}, CPU),
        ({"max_output_tokens": 300}, AWAY),
        ({"images": True}, AWAY),
        ({"queue_depth.local": 10.5}, AWAY),
    ],
)
def test_the_default_follows_the_rule_of_thumb(desk, has_gpu, changes, expected):
    tiers = configure(desk, "default", has_gpu)
    decision = decide(Project().policy, facts_from(SMALL | changes, tiers))
    assert decision.route == [tier for tier in expected if tier in tiers]
    assert not decision.min_confidence


@pytest.mark.parametrize(("name", "tier"), [("all-frontier", "frontier"), ("local-only", "local")])
def test_the_others_use_one_tier(desk, name, tier):
    tiers = configure(desk, name, has_gpu=True)
    assert decide(Project().policy, facts_from({}, tiers)).route == [tier]


@pytest.mark.parametrize("has_gpu", [False, True])
@pytest.mark.parametrize("name", SHIPPED)
def test_a_copy_is_the_same_version_and_passes_the_check(desk, name, has_gpu):
    configure(desk, name, has_gpu)
    desk.write("copy.yaml", desk.run("policy", "show", name))
    checked = json.loads(desk.run("policy", "check", "copy.yaml", "--json"))
    assert checked == {"version": Project().policy.version, "problems": []}


def test_a_missing_tier_is_named(desk):
    desk.configure(policy="default", tiers={"local": desk.tier("us")})
    error = desk.run("policy", "check", status=1)
    assert "tierline.yaml:3: policy default needs a tier named 'frontier'" in error
    (desk.folder / "tierline.yaml").unlink()
    assert "route: [local, frontier]" in desk.run("policy", "show", "default")
