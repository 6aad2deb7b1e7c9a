"""`policy replay` and `policy tune` on tasks that the real step loop ran."""

import json

import pytest
from pytest import approx

from tests.support import manual
from tests.support.books import CHEAP_PRICE, api_tier
from tests.support.learning_rig import LearningRig
from tests.support.model_server import PRICE
from tests.tuning.desk import ESCALATING, Desk, question, replayed, routed, tickets
from tierline.reports.selection import Selection
from tierline.tuning.history import load_history

CHEAP_USD, FRONTIER_USD = 0.00014, 0.0028


def cost(result, side="candidate", name="cost_per_resolved_usd", part="value"):
    amounts = result["figures"][name][side][part]
    return amounts and (float(amounts) if part == "value" else [a and float(a) for a in amounts])


def lacks(result):
    return {(gap["step"], gap["lacks"]): gap["steps"] for gap in result["gaps"]}


def test_today_equals_the_report_and_the_same_policy_changes_nothing(desk):
    first = desk.run(question(), {"tool": 1}, question("reply", score=1), resolved=False)
    desk.run(question(), redo_of=str(first))
    desk.outcome(desk.run(question(), tenant="acme"), event="corrected", human_minutes="3")
    desk.run(question(cheap="bad", frontier="bad"))
    desk.run(question(), resolved=None)
    desk.run(question(), at="2020-01-01T12:00Z")
    desk.submit(question())

    for flags in [(), ("--tenant", "acme"), ("--since", "2021-01-01"), ("--month", "2020-01")]:
        result, report = desk.replay(ESCALATING, *flags), desk.report(*flags)["total"]
        assert result["tasks"] == report["tasks"]
        assert cost(result, "today") == approx(float(report["cost_per_resolved_usd"]))
        assert result["figures"]["rework_rate"]["today"]["value"] == approx(
            float(report["rework_rate"])
        )
        assert cost(result, "difference", part="interval") == [0, 0]
        assert not result["gaps"]

    desk.sql("UPDATE tierline.tasks SET purpose = 'eval' WHERE tenant = 'acme'")
    assert "Tasks left out: 1 eval." in desk.replay(ESCALATING)["notes"]


def test_a_replay_equals_the_real_run_of_the_same_tasks(desk):
    questions = [question(score=0.5), question(score=0.8), question(cheap="bad"), question(score=1)]
    desk.serve(questions)
    rules = routed("cheap", "frontier", min_confidence=0.8)
    result = desk.replay(rules)
    desk.switch(rules)
    desk.serve(questions)

    ran = desk.report("--policy-version", result["version"])["total"]
    assert cost(result) == approx(float(ran["cost_per_resolved_usd"]))
    assert cost(result) == approx(CHEAP_USD + FRONTIER_USD / 2)
    assert result["tier_mix"]["cheap"]["difference"]["value"] == 0.25
    p50 = result["figures"]["latency_p50_ms"]
    assert (p50["today"]["value"], p50["candidate"]["value"]) == approx((1100, 100))


def test_what_history_lacks_is_bounded_and_named(desk):
    desk.run(question(cheap="b"), {"tool": 1}, question("reply", score=1))
    erased = desk.run(question())
    desk.run(question())
    desk.sql("SELECT tierline.erase_task(%s, false)", erased)

    result = desk.replay(routed("cheap"))
    assert lacks(result) == {
        ("intent", "outcome"): 1,
        ("intent", "erased"): 1,
        ("intent", "later"): 2,
    }
    assert cost(result) is None
    # The first task may end at once, and both may go on as it did, and in vain.
    later_usd = 0.001 + CHEAP_USD
    assert cost(result, part="bounds") == approx([CHEAP_USD, 3 * CHEAP_USD + 2 * later_usd])
    assert lacks(desk.replay(routed("frontier"))) == {("reply", "call"): 1}
    judged = routed("cheap", "frontier", judge={"tier": "frontier"})
    assert lacks(desk.replay(judged))["intent", "judge"] == 3
    text = desk.cli("policy", "replay", desk.write(routed("frontier"))).stdout
    assert "'reply' of scripted, 1 step: frontier was not asked. To know, run a canary" in text


def test_judges_repairs_and_unasked_scores(desk):
    judged = routed("cheap", "frontier", judge={"tier": "frontier"})
    desk.switch([judged[0] | {"repairs": 1}])
    desk.run(question())
    desk.run(question(cheap="b"))
    desk.run(question(cheap="bad", frontier="bad"))

    without_repairs = desk.replay(judged)
    assert cost(without_repairs, "difference") == approx(-FRONTIER_USD / 2)
    assert not without_repairs["gaps"]
    assert lacks(desk.replay([judged[0] | {"repairs": 2}])) == {("intent", "repair"): 1}
    scored = desk.replay(routed("cheap", "frontier", min_confidence=0.5))
    assert lacks(scored) == {("intent", "score"): 2}


def test_only_unbiased_labels_are_evidence(desk):
    for source in ("complaint", "sample"):
        desk.serve([question()], source=source, tenant=source)
    history = load_history(desk.database, desk.config, Selection())
    labels = {step.facts.tenant: step.label for step in history.steps()}
    assert labels == {"complaint": None, "sample": '"a"'}


def test_todays_prices_and_tenant_access_apply(desk):
    desk.run(question(), tenant="acme")
    dearer = PRICE | {"input_usd_per_mtok": 4}
    desk.configure(
        tiers={"cheap": api_tier("small", CHEAP_PRICE), "frontier": api_tier("big", dearer)}
    )
    result = desk.replay(ESCALATING)
    assert cost(result, "today") == approx(CHEAP_USD + FRONTIER_USD)
    assert cost(result, "difference") == approx(0.002)
    assert any(note.startswith("Prices have changed") for note in result["notes"])

    desk.configure(tenants={"acme": {"tiers": ["frontier"]}})
    assert cost(desk.replay(ESCALATING)) == approx(FRONTIER_USD + 0.002)


def test_a_floors_and_a_gates_own_history_is_read(shared_servers, tmp_path):
    gated = routed("cheap", "frontier", gate={"tier": "learned"}, floor={"min_agreement": 0.9})
    with LearningRig(shared_servers, tmp_path, gated, lambda _: "a", lambda _: "a") as rig:
        rig.ask({"text": "where is my card"})
        same, plain = replayed(rig, gated), replayed(rig, routed("frontier"))
        unguarded = routed("cheap", "frontier", gate={"tier": "learned"}, min_confidence=0.5)
        (tmp_path / "policy.yaml").write_text(json.dumps({"name": "test", "rules": unguarded}))
        rig.configure()
        rig.ask({"text": "where is my card"}, tenant="acme")
        untrained = replayed(rig, unguarded, "--tenant", "acme")
        done = rig.cli("policy", "tune", "--max-loss", 0.1, "--strong", "learned")
    assert "give another --strong" in done.stderr
    assert cost(untrained, "difference", "cost_per_task_usd") == 0 and not untrained["gaps"]
    assert any("not yet certified, and paid both tiers" in note for note in plain["notes"])
    assert cost(same, "difference", "cost_per_task_usd") == 0
    assert same["floors"][0]["threshold"] is None
    assert cost(plain, name="cost_per_task_usd") == approx(0.00108)
    assert not (same["gaps"] or plain["gaps"])


def test_bad_input_gives_one_line(desk):
    (desk.folder / "broken.yaml").write_text("name: [")
    floor = ["tune", "--min-accuracy", "0.9"]
    for arguments, words in [
        (["replay", "policy.yaml"], "there is no task to replay; run some tasks first"),
        ([*floor, "--tenant", "x"], "widen the selection"),
        (["replay", "none.yaml"], "there is no file none.yaml"),
        (["replay", "broken.yaml"], "broken.yaml:1"),
        (["replay", desk.write(routed("cheep"))], "did you mean 'cheap'"),
        (["replay", "policy.yaml", "--rework-usd", "nan"], "is not a number"),
        (["tune"], "give exactly one of"),
        (["tune", "--max-loss", "5"], "write 90% as 0.9"),
        ([*floor, "--p95", "soon"], "is not a length of time"),
        ([*floor, "-o", "policy.yaml"], "policy.yaml exists"),
        ([*floor, desk.write(ESCALATING * 2, "dead.yaml")], "can never match"),
    ]:
        done = desk.cli("policy", *arguments)
        assert done.exit_code and words in done.stderr and done.stderr.count("\n") == 1, done.stderr


@pytest.fixture(scope="module")
def busy(shared_servers, tmp_path_factory):
    with Desk(shared_servers, tmp_path_factory.mktemp("busy"), ESCALATING) as made:
        made.serve(tickets(110, seed=0))
        yield made


def test_a_sample_is_seeded_and_starts_from_the_reports_figure(busy):
    rules = routed("cheap", "frontier", min_confidence=0.5)
    one, again, other = (busy.replay(rules, "--max-tasks", 100, "--seed", s) for s in (1, 1, 2))
    assert one == again and one["figures"] != other["figures"]
    assert (one["tasks"], one["selected_tasks"]) == (100, 110)
    assert cost(one, "today") == approx(float(busy.report()["total"]["cost_per_resolved_usd"]))
    assert "random sample of 100 of 110 tasks (seed 1)" in one["notes"][0]


def test_tune_writes_a_checked_policy_and_applies_nothing(busy):
    flags = ["policy", "tune", "--min-accuracy", 0.7, "--rework-usd", 0, "-o", "tuned.yaml"]
    text = busy.cli(*flags).stdout
    assert "+    floor: {min_accuracy: 0.7}" in text and "55 held-out tasks" in text
    assert busy.cli("policy", "check", "tuned.yaml").exit_code == 0
    result = json.loads(busy.cli(*flags, "--force", "--json").stdout)
    assert result["from"] in busy.cli("policy", "show").stdout
    [chosen] = [point for point in result["steps"][0]["curve"] if point["is_chosen"]]
    assert chosen["has_floor"] and float(chosen["calls_usd_per_step"]) < 0.0005

    done = busy.cli("policy", "tune", "--min-accuracy", 0.9999, "--p95", "1ms", "-o", "no.yaml")
    assert done.exit_code == 1 and "Nothing meets" in done.stdout
    assert not (busy.folder / "no.yaml").exists()


def test_the_manuals_commands_run(busy):
    busy.write(routed("cheap", "frontier", min_confidence=0.8), "mine.yaml")
    for command in manual.commands(manual.blocks("engineers/trying-changes", "sh")[0]):
        done = busy.cli(*command)
        assert done.exit_code == 0, done.output
