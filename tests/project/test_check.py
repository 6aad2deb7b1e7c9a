import json
import shlex

import pytest

from tierline.local import diagnosis
from tierline.project.project import Project

PII = {"residency": {"pii": ["onprem"]}}
REST = {"route": ["local"]}


def rule(route="local", **when):
    return {"when": when, "route": route}


def problems(desk, *rules):
    desk.policy("policy.yaml", *rules)
    return desk.run("policy", "check", status=1).splitlines()


def passes(desk, *rules):
    desk.policy("policy.yaml", *rules)
    return "no problems" in desk.run("policy", "check")


@pytest.mark.parametrize(
    ("rules", "line", "words"),
    [
        ([rule("lcal", step="a"), REST], 3, "did you mean 'local'?"),
        ([rule(workflow="triag"), REST], 3, "did you mean 'triage'?"),
        ([rule(data_class="phi"), REST], 3, "data class 'phi' is not under `residency`"),
        ([rule(priority={"min": 101}), REST], 3, "a whole number from -100 to 100"),
        ([rule(turn={"min": 1.2, "max": 1.8}), REST], 3, "turn is never 1.2 to 1.8"),
        ([rule(kv_cache_use={"local": {"min": 80}}), REST], 3, "from 0 to 1"),
        ([REST, rule(step="a")], 4, "rule 2 can never match: rule 1 takes all"),
        (
            [rule(input_tokens={"max": 10}), rule(input_tokens={"min": 11}), REST],
            5,
            "rules 1 and 2 together take",
        ),
        ([rule(input_tokens={"max": 10}), rule(input_tokens={"min": 12})], 4, "input_tokens=11;"),
    ],
)
def test_a_fault_is_named_with_its_line(desk, rules, line, words):
    [problem] = problems(desk, *rules)
    assert f"policy.yaml:{line}: " in problem
    assert words in problem


def test_an_uncovered_example_can_be_pasted_into_explain(desk):
    [problem] = problems(desk, rule(turn={"min": 1}), rule(tools=False), rule(step="a b"))
    pairs = shlex.split(problem.partition("a step with ")[2].partition(";")[0])
    assert "no rule of policy" in desk.run("policy", "explain", *pairs)


def test_only_steps_that_the_project_can_take_need_a_rule(desk):
    assert passes(desk, rule(workflow="triage"))
    assert passes(desk, rule(workflow="triage"), REST)
    desk.configure(**PII, default_data_class="pii")
    assert passes(desk, rule(data_class="pii"))


def test_a_queue_depth_has_fractions_only_with_several_instances(desk):
    rules = [rule(queue_depth={"local": limit}) for limit in ({"max": 10}, {"min": 11})]
    assert passes(desk, *rules)
    local = {"engine": "llama.cpp", "model": "m.gguf", "price": {"usd_per_hour": 1}, "instances": 2}
    desk.configure(tiers={"local": local})
    assert "queue_depth.local=10.5" in problems(desk, *rules)[0]


def test_a_data_class_needs_a_route_in_each_rule_that_it_reaches(desk):
    desk.configure(**PII)
    [problem] = problems(desk, rule(step="a"), rule("frontier", step="b"), {"route": "frontier"})
    assert problem.startswith("policy.yaml:4: data class pii has no usable route in rule 2")
    assert "may not go to region us), nor in rule 3" in problem
    [problem] = problems(desk, *(rule("frontier", step=name) for name in "abcde"), REST)
    assert "nor in rules 2, 3 and 4, among others" in problem
    assert passes(desk, rule(data_class="pii"), {"route": "frontier"})


def test_a_barred_judge_leaves_no_route(desk):
    desk.configure(**PII)
    [problem] = problems(desk, {"route": "local", "judge": {"tier": "frontier"}})
    assert "needs frontier as judge" in problem


def test_a_tenant_needs_a_tier_from_its_list(desk):
    desk.configure(tenants={"acme": {"tiers": ["frontier"]}, "*": {"tiers": ["local"]}})
    assert "tenant acme has no usable route" in problems(desk, REST)[0]
    assert "an unlisted tenant has no" in problems(desk, {"route": "frontier"})[0]
    assert passes(desk, rule("frontier", tenant="acme"), REST)


def test_images_count_once_a_tier_takes_them(desk):
    assert passes(desk, rule(images=True), REST)
    tiers = {"local": desk.tier("onprem"), "frontier": desk.tier("us", images=True)}
    desk.configure(tiers=tiers)
    assert passes(desk, REST)
    assert "a step with images has no" in problems(desk, rule(images=True), REST)[0]
    desk.configure(tiers=tiers, **PII)
    [problem] = problems(desk, rule(["local", "frontier"], images=True), REST)
    assert "data class pii, with images, has no" in problem


def test_findings_come_as_json(desk):
    desk.policy("other.yaml", rule(tools=False))
    [problem] = json.loads(desk.run("policy", "check", "other.yaml", "--json", status=1))[
        "problems"
    ]
    assert (problem["kind"], problem["where"]) == ("uncovered", "other.yaml:3")
    assert problem["example"] == {"tools": True}


def test_findings_stop_no_start_and_doctor_lists_them(desk, monkeypatch):
    monkeypatch.setattr(diagnosis, "_check_tiers", lambda project: [])
    monkeypatch.setattr(diagnosis, "describe", lambda kind, major: "installed")
    desk.policy("policy.yaml", REST, REST)
    Project().check()
    [fault] = [finding for finding in diagnosis.diagnose() if not finding.ok]
    assert "policy.yaml:4: rule 2 can never match" in fault.detail
