"""Floors, through the step loop, the database and the trainer."""

import json
from decimal import Decimal

import pytest

from tests.learning.tickets import TOPICS, teach, topic_of
from tierline.learning.examples import evidence_from
from tierline.learning.learners import Setup
from tierline.tasks.submissions import Submission, submit
from tierline_policies.floors.evidence import known_results
from tierline_policies.routing.quality import Floor

ACCURACY = {"floor": {"min_accuracy": 0.7, "audit": {"share": 0}}}


def wrong(text):
    return TOPICS[TOPICS.index(topic_of(text)) - 1]


def certify(rig, tickets, **how):
    assert teach(rig, tickets, 40, **how) == 40
    assert rig.floors()[0]["state"] == "testing"
    assert teach(rig, tickets, 35, **how) == 35
    assert rig.floors()[0]["state"] == "certified"


def test_the_strong_tier_answers_until_later_labels_certify_a_version(open_rig, tickets):
    rig = open_rig(ACCURACY)
    assert "no step has run under it yet" in rig.cli("policy", "status").stdout
    teach(rig, tickets, 5)
    text = rig.cli("policy", "status").stdout
    assert "Not certified, so frontier answers." in text
    assert "more labels, if it is 5 points better than the floor" in text
    certify(rig, tickets, label=topic_of)
    [floor] = rig.floors()
    assert (floor["certificate"]["results"], floor["counts"]["census_labels"]) == (35, 75)
    assert "accuracy on 35 later labels" in rig.cli("policy", "status").stdout
    assert teach(rig, tickets, 20) <= 2
    decision = rig.value("SELECT decision FROM tierline.steps ORDER BY started_at DESC LIMIT 1")
    assert decision["certificate"] == floor["certificate"]["id"]

    # Each of the things that a certificate covers.
    assert teach(rig, tickets, 2, ticket={"system": "Another prompt."}) == 2
    assert teach(rig, tickets, 2, tenant="acme") == 2
    rig.engines["learned"].weights = "another model"
    assert rig.ask(tickets.make("login"))[1] == "login"
    assert rig.value("SELECT tier FROM tierline.attempts ORDER BY started_at DESC") == "frontier"
    rig.engines["learned"].weights = "words"
    assert teach(rig, tickets, 5) <= 1
    rig.engines["frontier"].weights = "snapshot-2"
    rig.engines["frontier"].respond = lambda text: "login"
    rig.ask({"text": "unheard of", "choices": TOPICS})
    rig.learn()
    assert teach(rig, tickets, 3) == 3


def test_complaints_teach_and_never_certify(open_rig, tickets):
    rig = open_rig(ACCURACY)
    for _ in range(2):
        assert teach(rig, tickets, 45, label=topic_of, source="complaint") == 45
    assert rig.value("SELECT count(*) FROM tierline.trials") == 0
    assert "Complaints teach, but prove nothing" in rig.cli("policy", "status").stdout


def test_a_census_whose_wrong_answers_are_slow_to_come_certifies_nothing(open_rig, tickets):
    rig = open_rig(ACCURACY)
    teach(rig, tickets, 40, label=topic_of)
    for _ in range(35):
        ticket = tickets.make()
        rig.label(rig.ask(ticket)[0], topic_of(ticket["text"]))
        rig.ask(tickets.make())
    rig.learn()
    [floor] = rig.floors()
    assert (floor["state"], floor["trials"][0]["awaited"]) == ("testing", 34)
    assert "34 steps lack their census label" in floor["notes"][0]


def test_escalations_count_against_the_floor(open_rig, tickets):
    # The check refuses a third of the learned tier's answers, and the frontier gets those wrong.
    rig = open_rig({"floor": {"min_accuracy": 0.8}}, strong=lambda text: "delivery")
    for _ in range(2):
        assert teach(rig, tickets, 50, label=topic_of, ticket={"refuse": "login"}) == 50
    assert teach(rig, tickets, 50, label=topic_of, ticket={"refuse": "login"}) == 50
    assert rig.floors()[0]["state"] != "certified"


def test_a_new_version_earns_its_own_certificate_while_the_old_one_serves(open_rig, tickets):
    rig = open_rig(ACCURACY)
    certify(rig, tickets, label=topic_of)
    first = rig.floors()[0]["certificate"]["version"]
    assert teach(rig, tickets, 30, label=topic_of) <= 3
    [floor] = rig.floors()
    assert floor["certificate"]["version"] == first < floor["trials"][-1]["version"]
    teach(rig, tickets, 35, label=topic_of)
    assert rig.floors()[0]["certificate"]["version"] > first
    # What the old one served is not held to the new one's baselines.
    rig.sql("UPDATE tierline.trials SET baselines = '{\"agreement\": 0.9}'")
    rig.sql("UPDATE tierline.examples SET is_sampled = true, strong_answer = 'x' WHERE is_served")
    teach(rig, tickets, 1)
    assert rig.value("SELECT count(*) FROM tierline.quality_alerts") == 0
    rig.cli("learned", "rollback", "classify")
    rig.learn()
    assert rig.floors()[0]["certificate"]["version"] == first


def test_on_drift_traffic_goes_back_up_and_an_alert_fires(open_rig, tickets):
    hook = {"url": "http://127.0.0.1:9/", "secret_env": "S", "events": ["quality_alert"]}
    rig = open_rig(ACCURACY, webhooks={"ops": hook})
    certify(rig, tickets, label=topic_of)
    teach(rig, tickets, 15, label=wrong, source="complaint")
    assert rig.floors()[0]["state"] == "certified"
    teach(rig, tickets, 15, label=wrong)
    assert teach(rig, tickets, 3) == 3
    [alert] = rig.sql("SELECT type, details FROM tierline.deliveries")
    assert (alert["type"], alert["details"]["cause"]) == ("quality_alert", "drift")
    assert "sort/classify for default: accuracy was" in alert["details"]["message"]
    assert "certificate drifted" in rig.cli("policy", "status").stdout


def test_audits_are_charged_capped_and_change_no_answer(open_rig, tickets):
    rig = open_rig({"floor": {"min_agreement": 0.7, "audit": {"share": 0.5, "max_per_day": 20}}})
    certify(rig, tickets)
    assert "Agreement is not accuracy" in rig.cli("policy", "status").stdout
    rig.engines["frontier"].respond = wrong
    served = [(ticket, rig.ask(ticket)[1]) for ticket in (tickets.make() for _ in range(90))]
    assert sum(topic_of(ticket["text"]) != answer for ticket, answer in served) <= 6
    audits = rig.sql("SELECT tier, cost_usd FROM finance.charges WHERE purpose = 'audit'")
    assert 16 <= len(audits) <= 20
    assert {(a["tier"], a["cost_usd"]) for a in audits} == {("frontier", Decimal("0.00108"))}
    assert rig.value("SELECT audits FROM tierline.setups") == 20
    assert not rig.sql(
        "SELECT 1 FROM tierline.steps s JOIN tierline.attempts a ON step_id = s.id "
        "WHERE purpose = 'audit' "
        "AND (escalated OR decision #> '{call_probability,frontier}' <> '0.5')"
    )
    rig.learn()
    assert "agreement was" in rig.value("SELECT message FROM tierline.quality_alerts")


def test_an_audit_with_no_money_fails_no_task(open_rig, tickets):
    rig = open_rig({"floor": {"min_agreement": 0.7, "audit": {"share": 0.5}}})
    certify(rig, tickets)
    answers = [rig.ask(tickets.make("login"), budget_usd="0.0000001")[1] for _ in range(20)]
    assert answers.count("login") >= 18
    assert not rig.sql("SELECT 1 FROM finance.charges WHERE purpose = 'audit'")


def test_a_loss_is_measured_against_the_strong_tier(open_rig, tickets):
    rig = open_rig({"floor": {"max_loss": 0.2}}, strong=lambda text: "login")
    certify(rig, tickets, label=topic_of)
    assert 0.4 < rig.floors()[0]["certificate"]["mean_result"] < 0.9
    assert "points above frontier" in rig.cli("policy", "status").stdout


def test_a_floor_sets_the_threshold_on_a_models_own_confidence(open_rig, tickets):
    def cheap(text):
        return ("billing", 0.3) if "login" in text else (topic_of(text), 0.9)

    rule = {"route": ["cheap", "frontier"], "floor": {"min_accuracy": 0.75, "audit": {"share": 0}}}
    rig = open_rig(rule, cheap=cheap)
    certify(rig, tickets, label=topic_of)
    assert rig.floors()[0]["certificate"]["threshold"] == 0.9
    assert teach(rig, tickets, 4, ticket={"topic": "delivery"}) == 0
    assert teach(rig, tickets, 4, ticket={"topic": "login"}) == 4


def test_a_sorted_file_of_history_certifies_with_no_wait(open_rig, tickets, tmp_path):
    rig = open_rig({"floor": {"min_accuracy": 0.9}})
    rows = [f"{tickets.text(topic)},{topic}" for topic in TOPICS for _ in range(130)]
    path = tmp_path / "history.csv"
    path.write_text("\n".join(["text,label", *rows, "no label,", rows[0][:-7] + "login"]))
    assert "--source census" in rig.cli("learned", "import", "classify", path).stderr
    done = rig.cli("learned", "import", "classify", path, "--source", "census", "--json")
    assert (done.exit_code, json.loads(done.stdout)["refused"]) == (1, 2)
    assert "history.csv:393: line 2 has the same text with another label" in done.stderr
    again = rig.cli("learned", "import", "classify", path, "--source", "census", "--json")
    assert json.loads(again.stdout)["added"] == 0

    assert teach(rig, tickets, 3) == 3
    certificate = rig.floors()[0]["certificate"]
    trained_on = rig.value(
        "SELECT cardinality(example_ids) FROM tierline.learned_versions WHERE number = %s",
        certificate["version"],
    )
    assert trained_on + certificate["results"] == json.loads(done.stdout)["added"]

    assert "imported examples" in rig.cli("erase", "--tenant", "default", "--yes").stdout
    assert rig.value("SELECT count(*) FROM tierline.examples") == 0
    assert teach(rig, tickets, 1) == 1


def test_stored_tasks_teach_a_rule_that_came_after_them(open_rig, tickets):
    rig = open_rig({"route": ["frontier"]}, residency={"abroad": ["us"]})
    teach(rig, tickets, 40, label=topic_of)
    teach(rig, tickets, 2, data_class="abroad")
    assert "apply such a policy first" in rig.cli("learned", "import", "classify").stderr
    rules = [{"route": ["learned", "frontier"], **ACCURACY}]
    (rig.folder / "policy.yaml").write_text(json.dumps({"name": "test", "rules": rules}))
    rig.configure()
    done = rig.cli("learned", "import", "sort/classify", "--json")
    assert json.loads(done.stdout) == {"added": 40, "known": 0, "left_out": 2}
    teach(rig, tickets, 3)
    assert rig.floors()[0]["state"] == "testing"


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda n: ({"system": f"Today is day {n}."}, "login"), "differ from task to task"),
        (lambda n: ({}, "logn"), "such as 'logn', are none of the step's choices"),
    ],
)
def test_the_status_says_what_stands_in_the_way(open_rig, tickets, change, note):
    rig = open_rig(ACCURACY)
    for number in range(6):
        more, label = change(number)
        rig.label(rig.ask(tickets.make(**more))[0], label)
    assert note in rig.cli("policy", "status").stdout


def test_history_that_tierline_ran_itself_is_no_evidence(open_rig, tickets, tmp_path):
    rig = open_rig(ACCURACY)
    made = [tickets.make() for _ in range(6)]
    for ticket in made:
        rig.ask(ticket)
    texts = [ticket["text"] for ticket in made] + [tickets.text("login") + " new"]
    path = tmp_path / "history.csv"
    for source in ("census", "sample"):
        path.write_text("\n".join(["text,label", *(f"{t},{topic_of(t)}" for t in texts)]))
        rig.cli("learned", "import", "classify", path, "--source", source)
        rig.learn()
        counts = rig.floors()[0]["counts"]
        assert (counts["results"], counts["complaints"]) == (1, 6)


def test_steps_that_await_the_strong_tier_fail_no_trial(open_rig, tickets):
    rig = open_rig({"floor": {"min_agreement": 0.7}})
    teach(rig, tickets, 40)
    for _ in range(8):
        rig.ask(tickets.make())
    in_flight = "UPDATE tierline.examples SET strong_answer = NULL WHERE id > 40"
    rig.sql(in_flight)
    rig.learn()
    [trial] = rig.floors()[0]["trials"]
    assert (trial["state"], trial["results"], trial["awaited"]) == ("testing", 0, 8)


def rows_walked_past(plan):
    """In the primary key. A table as small as a test's may rightly be read whole instead."""
    own = plan.get("Rows Removed by Filter", 0) if plan.get("Index Name") == "examples_pkey" else 0
    return own + sum(map(rows_walked_past, plan.get("Plans", [])))


def test_training_walks_past_no_other_learners_examples(open_rig, tickets, monkeypatch):
    rig = open_rig(ACCURACY, learning={"max_examples": 100})
    teach(rig, tickets, 40, label=topic_of)
    teach(rig, tickets, 1, tenant="busy")
    # Enough of its own that a walk back through all examples looks quick, and then the other's.
    for tenant, copies in (("default", 75), ("busy", 5000)):
        rig.sql(
            """
            INSERT INTO tierline.examples (learner_id, source_id, tenant, data_classes, setup_id,
                population, prompt_fingerprint, text, embedding, embedder, cheap_fingerprint,
                is_sampled, strong_answer, label, label_source)
            SELECT learner_id, gen_random_uuid(), tenant, data_classes, setup_id, population,
                   prompt_fingerprint, text || random(), embedding, embedder, cheap_fingerprint,
                   is_sampled, strong_answer, label, label_source
            FROM tierline.examples, generate_series(1, %s) WHERE tenant = %s
            """,
            *(copies, tenant),
        )
    rig.sql("UPDATE tierline.learners SET busy_until = 'infinity' WHERE tenants = '{busy}'")
    rig.sql("ANALYZE tierline.examples")
    rows, walked_past = rig.database.rows, {}

    def explaining(query, **values):
        if query.lstrip().startswith("SELECT") and "tierline.examples" in query:
            [explained] = rows(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}", **values)
            walked_past[query] = rows_walked_past(explained["QUERY PLAN"][0]["Plan"])
        return rows(query, **values)

    monkeypatch.setattr(rig.database, "rows", explaining)
    rig.trainer.run_pending()
    assert rig.value("SELECT max(number) FROM tierline.learned_versions") == 2
    assert [query for query, count in walked_past.items() if count >= 5000] == []


def test_a_trial_does_not_outlive_its_first_steps(open_rig, tickets):
    rig = open_rig(ACCURACY, retention={"content": "1d"})
    teach(rig, tickets, 35, label=topic_of)
    rig.sql("UPDATE tierline.trials SET opened_at = now() - interval '25 hours'")
    teach(rig, tickets, 1)
    assert rig.floors()[0]["trials"][0]["why"] == "its first steps expired"


def test_a_verdict_on_the_cheap_answer_says_nothing_of_a_strong_one_that_differs():
    setup = Setup(population="", prompt_fingerprint="", strong_tier="f", when="", is_free_text=True)
    row = dict.fromkeys(["strong_fingerprint", "cheap_passed"]) | {
        "cheap_answer": "mine",
        "strong_answer": "another",
        "is_served": True,
        "is_sampled": True,
        "label_source": "sample",
        "change": 0,
    }
    rows = [row | {"label": verdict} for verdict in (True, False)]
    evidence = evidence_from(setup, rows, [("mine", 1)] * 2, None)
    assert list(known_results(Floor(max_loss=0.1), evidence, 0.5)) == [0, -1]


def test_a_misnamed_label_and_a_barred_strong_tier_are_pointed_out(open_rig, tickets):
    rig = open_rig(ACCURACY, residency={"pii": ["onprem"]})
    # Before any task has run there is no name to hold it against.
    task = submit(rig.database, rig.project, Submission(workflow="sort", input=tickets.make()))
    rig.outcome(task.id, step="clasify", label="login", source="census")
    rig.run_queued()
    assert "labels for 'clasify' are not used" in rig.cli("policy", "status").stdout
    assert "pii" in rig.cli("policy", "check").stdout


def test_a_complaint_neither_changes_a_sampled_label_nor_its_turn(open_rig, tickets):
    rig = open_rig(ACCURACY)
    task_id, _ = rig.ask(tickets.make("login"))
    query = "SELECT label, label_source, change FROM tierline.examples"
    rig.label(task_id, "login", "sample")
    sampled = rig.sql(query)
    rig.label(task_id, "billing", "complaint")
    assert rig.sql(query) == sampled
    rig.label(task_id, "delivery", "sample")
    assert rig.value(query) == "delivery"
