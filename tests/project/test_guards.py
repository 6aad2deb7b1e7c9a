"""No cheap answer is served unless something could have rejected it."""

import json
import re
from importlib.resources import files

import pytest
import yaml

from tests.support import manual
from tierline.config.shipped import shipped_text
from tierline.project.project import Project
from tierline_policies.lint.given_facts import facts_from
from tierline_policies.routing.decision import decide
from tierline_policies.routing.facts import TierFacts
from tierline_policies.routing.policy import Policy

BY_THE_HOUR = {"price": {"usd_per_hour": 1}}
STRONG = {"route": "frontier"}
CASCADE = {"route": ["local", "frontier"]}
FLOWS = """\
from tierline import workflow

@workflow
def triage(run, ticket: dict):
    run.ask("classify", "Hello", output=bool)
    run.ask("reply", "Hello", check=lambda text: "A17" in text)
"""


@pytest.fixture
def desk(desk):
    desk.configure(
        tiers={
            "learned": {"engine": "learned", "model": "e"} | BY_THE_HOUR,
            "local": {"engine": "llama.cpp", "model": "m.gguf", "region": "onprem"} | BY_THE_HOUR,
            "gpu": desk.tier("onprem", **BY_THE_HOUR),
            "frontier": desk.tier("us"),
        }
    )
    return desk


def found(desk, *rules, status):
    desk.policy("policy.yaml", *rules)
    return json.loads(desk.run("policy", "check", "--json", status=status))


def shipped():
    yield "default", shipped_text("default", ["gpu"])
    template = (files("tierline") / "templates/common/policy.yaml").read_text()
    yield "template", re.sub(r"\[local\] +# with a frontier tier: ", "", template)
    for file in (files("tierline") / "demo/project").iterdir():
        if file.name.endswith(".yaml"):
            yield file.name, file.read_text()
    for name, example in manual.every_block("yaml"):
        if "rules" in yaml.safe_load(example):
            yield name, example


@pytest.mark.parametrize(("name", "text"), list(shipped()), ids=lambda value: value[:16])
def test_what_we_ship_serves_a_cheap_answer_only_under_a_check_a_judge_or_a_floor(name, text):
    for rule in Policy.model_validate(yaml.safe_load(text)).rules:
        assert rule.route == ["frontier"] or rule.when.checked or rule.judge or rule.floor, rule


@pytest.mark.parametrize(
    ("rule", "tier"),
    [
        (CASCADE, "local"),
        (CASCADE | {"when": {"kind": "classify"}}, "local"),
        (CASCADE | {"when": {"checked": False}}, "local"),
        (CASCADE | {"judge": {"tier": "local"}}, "local"),
        (CASCADE | {"gate": {"tier": "learned"}}, "local"),
        ({"route": ["gpu", "frontier"]}, "gpu"),
        ({"route": ["local", "gpu"]}, "local"),
        ({"route": ["learned", "frontier"]}, "learned"),
    ],
)
def test_a_route_that_could_reject_nothing_is_named(desk, rule, tier):
    rules = [rule, STRONG] if "when" in rule else [rule]
    [problem] = found(desk, *rules, status=1)["problems"]
    assert problem["where"] == "policy.yaml:3"
    assert f"{tier}'s answer" in problem["message"]


@pytest.mark.parametrize(
    "rules",
    [
        [CASCADE | {"when": {"checked": True}}, STRONG],
        [STRONG | {"when": {"checked": False}}, CASCADE],
        [CASCADE | {"judge": {"tier": "frontier"}}],
        [CASCADE | {"floor": {"min_accuracy": 0.9}}],
        [CASCADE | {"min_confidence": 0.9}],
        [{"route": ["learned", "frontier"], "min_confidence": 0.9}],
    ],
)
def test_a_guarded_route_is_not(desk, rules):
    assert "rule 1" not in json.dumps(found(desk, *rules, status=0))


def test_the_workflows_own_checks_count(desk):
    desk.write("desk_flows.py", FLOWS)
    assert "notes" not in found(desk, CASCADE | {"when": {"step": "reply"}}, STRONG, status=0)
    [problem] = found(desk, CASCADE, status=1)["problems"]
    assert "step=classify" in problem["message"]


@pytest.mark.parametrize(
    "rule",
    [
        {"route": "local"},
        {"route": ["frontier", "local"], "min_confidence": 0.9},
        STRONG | {"fallback": {"frontier": "local"}},
        STRONG | {"out_of_money": "local"},
    ],
)
def test_a_cheap_tier_that_a_rule_trusts_outright_gets_a_note(desk, rule):
    [note] = found(desk, rule, status=0)["notes"]
    assert "local's answer" in note["message"]


def test_with_no_stronger_tier_there_is_nothing_to_say(desk):
    config = yaml.safe_load((desk.folder / "tierline.yaml").read_text())
    del config["tiers"]["gpu"]
    desk.configure(tiers=config["tiers"], residency={"pii": ["onprem"]})
    private = {"when": {"data_class": "pii"}, "route": "local"}
    assert "notes" not in found(desk, private, STRONG, status=0)


@pytest.mark.parametrize("route", [["learned", "frontier"], ["frontier", "learned"], ["learned"]])
def test_a_learned_tier_has_no_threshold_but_the_users(desk, route):
    tiers = {"learned": TierFacts(is_learned=True), "frontier": TierFacts()}
    facts = facts_from({"has_choices": True}, tiers)
    desk.policy("policy.yaml", {"route": route})
    assert decide(Project().policy, facts).min_confidence["learned"] > 1
    desk.policy("policy.yaml", {"route": route, "min_confidence": 0.8})
    assert decide(Project().policy, facts).min_confidence["learned"] == 0.8
