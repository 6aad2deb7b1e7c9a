"""A gate on an open-ended step, whose cheap tier fails at one topic."""

from tests.learning.tickets import TOPICS, topic_of

GATED = {"route": ["cheap", "frontier"], "gate": {"tier": "learned"}}


def cheap(text):
    return "I cannot tell, so: none" if "login" in text else f"It is about: {topic_of(text)}"


def strong(text):
    return f"After much thought, the topic is: {topic_of(text)}"


def run(rig, tickets, count, after=lambda task_id, topic, answer: None, **ticket):
    for number in range(count):
        topic = TOPICS[number % 3]
        task_id, answer = rig.ask({"text": tickets.text(topic), **ticket})
        after(task_id, topic, answer)
    rig.learn()


def tiers_asked(rig, tickets, topic):
    task_id, _ = rig.ask({"text": tickets.text(topic)})
    query = "SELECT tier FROM tierline.attempts WHERE task_id = %s ORDER BY started_at"
    return [row["tier"] for row in rig.sql(query, task_id)]


def test_outcomes_teach_it_to_send_hard_steps_straight_to_the_strong_tier(open_rig, tickets):
    rig = open_rig(GATED | {"min_confidence": 0.5}, strong, cheap=cheap)
    # Until it has learned, only the step's own check can accept a cheap answer.
    assert tiers_asked(rig, tickets, "billing") == ["learned", "cheap", "frontier"]

    def report(task_id, topic, answer):
        rig.outcome(task_id, event="resolved" if topic in answer else "reopened")

    run(rig, tickets, 75, report, refuse="No.")
    assert tiers_asked(rig, tickets, "billing") == ["learned", "cheap"]
    routes = [tiers_asked(rig, tickets, "login") for _ in range(12)]
    assert routes.count(["learned", "frontier"]) >= 8
    assert all(route[-1] == "frontier" for route in routes)

    rig.engines["learned"].is_down = True
    assert tiers_asked(rig, tickets, "billing") == ["learned", "frontier"]


def test_a_floor_certifies_a_gate_on_the_part_of_the_answer_that_matters(open_rig, tickets):
    floor = {"floor": {"min_accuracy": 0.8, "audit": {"share": 0}}, "compare": r": (\w+)$"}
    rig = open_rig(GATED | floor, strong, cheap=cheap)
    for count in (60, 45):
        assert tiers_asked(rig, tickets, "billing") == ["learned", "cheap", "frontier"]
        run(rig, tickets, count, lambda task_id, topic, _: rig.label(task_id, topic, "sample"))
    assert 0.3 < rig.floors()[0]["certificate"]["escalation_rate"] < 0.5
    assert tiers_asked(rig, tickets, "login") == ["learned", "frontier"]
    served = [tiers_asked(rig, tickets, "delivery") for _ in range(10)]
    assert served.count(["learned", "cheap"]) >= 7


def test_residency_that_bars_the_gate_passes_over_its_tier(open_rig, tickets):
    rig = open_rig(GATED, strong, cheap=cheap, tenants={"*": {"tiers": ["cheap", "frontier"]}})
    assert tiers_asked(rig, tickets, "billing") == ["frontier"]
    assert rig.value("SELECT count(*) FROM tierline.examples") == 0
