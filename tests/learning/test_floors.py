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


def certify(school, tickets, **how):
    assert teach(school, tickets, 40, **how) == 40
    assert school.floors()[0]["state"] == "testing"
    assert teach(school, tickets, 35, **how) == 35
    assert school.floors()[0]["state"] == "certified"


def test_the_strong_tier_answers_until_later_labels_certify_a_version(open_school, tickets):
    school = open_school(ACCURACY)
    assert "no step has run under it yet" in school.cli("policy", "status").stdout
    teach(school, tickets, 5)
    text = school.cli("policy", "status").stdout
    assert "Not certified, so frontier answers." in text
    assert "more labels, if it is 5 points better than the floor" in text
    certify(school, tickets, label=topic_of)
    [floor] = school.floors()
    assert (floor["certificate"]["results"], floor["counts"]["census_labels"]) == (35, 75)
    assert "accuracy on 35 later labels" in school.cli("policy", "status").stdout
    assert teach(school, tickets, 20) <= 2
    decision = school.value("SELECT decision FROM tierline.steps ORDER BY started_at DESC LIMIT 1")
    assert decision["certificate"] == floor["certificate"]["id"]

    # Each of the things that a certificate covers.
    assert teach(school, tickets, 2, ticket={"system": "Another prompt."}) == 2
    assert teach(school, tickets, 2, tenant="acme") == 2
    school.engines["learned"].weights = "another model"
    assert school.ask(tickets.make("login"))[1] == "login"
    assert school.value("SELECT tier FROM tierline.attempts ORDER BY started_at DESC") == "frontier"
    school.engines["learned"].weights = "words"
    assert teach(school, tickets, 5) <= 1
    school.engines["frontier"].weights = "snapshot-2"
    school.engines["frontier"].respond = lambda text: "login"
    school.ask({"text": "unheard of", "choices": TOPICS})
    school.learn()
    assert teach(school, tickets, 3) == 3


def test_complaints_teach_and_never_certify(open_school, tickets):
    school = open_school(ACCURACY)
    for _ in range(2):
        assert teach(school, tickets, 45, label=topic_of, source="complaint") == 45
    assert school.value("SELECT count(*) FROM tierline.trials") == 0
    assert "Complaints teach, but prove nothing" in school.cli("policy", "status").stdout


def test_a_census_whose_wrong_answers_are_slow_to_come_certifies_nothing(open_school, tickets):
    school = open_school(ACCURACY)
    teach(school, tickets, 40, label=topic_of)
    for _ in range(35):
        ticket = tickets.make()
        school.label(school.ask(ticket)[0], topic_of(ticket["text"]))
        school.ask(tickets.make())
    school.learn()
    [floor] = school.floors()
    assert (floor["state"], floor["trials"][0]["awaited"]) == ("testing", 34)
    assert "34 steps lack their census label" in floor["notes"][0]


def test_escalations_count_against_the_floor(open_school, tickets):
    # The check refuses a third of the learned tier's answers, and the frontier gets those wrong.
    school = open_school({"floor": {"min_accuracy": 0.8}}, strong=lambda text: "delivery")
    for _ in range(2):
        assert teach(school, tickets, 50, label=topic_of, ticket={"refuse": "login"}) == 50
    assert teach(school, tickets, 50, label=topic_of, ticket={"refuse": "login"}) == 50
    assert school.floors()[0]["state"] != "certified"


def test_a_new_version_earns_its_own_certificate_while_the_old_one_serves(open_school, tickets):
    school = open_school(ACCURACY)
    certify(school, tickets, label=topic_of)
    first = school.floors()[0]["certificate"]["version"]
    assert teach(school, tickets, 30, label=topic_of) <= 3
    [floor] = school.floors()
    assert floor["certificate"]["version"] == first < floor["trials"][-1]["version"]
    teach(school, tickets, 35, label=topic_of)
    assert school.floors()[0]["certificate"]["version"] > first
    # What the old one served is not held to the new one's baselines.
    school.sql("UPDATE tierline.trials SET baselines = '{\"agreement\": 0.9}'")
    school.sql(
        "UPDATE tierline.examples SET is_sampled = true, strong_answer = 'x' WHERE is_served"
    )
    teach(school, tickets, 1)
    assert school.value("SELECT count(*) FROM tierline.quality_alerts") == 0
    school.cli("learned", "rollback", "classify")
    school.learn()
    assert school.floors()[0]["certificate"]["version"] == first


def test_on_drift_traffic_goes_back_up_and_an_alert_fires(open_school, tickets):
    hook = {"url": "http://127.0.0.1:9/", "secret_env": "S", "events": ["quality_alert"]}
    school = open_school(ACCURACY, webhooks={"ops": hook})
    certify(school, tickets, label=topic_of)
    teach(school, tickets, 15, label=wrong, source="complaint")
    assert school.floors()[0]["state"] == "certified"
    teach(school, tickets, 15, label=wrong)
    assert teach(school, tickets, 3) == 3
    [alert] = school.sql("SELECT type, details FROM tierline.deliveries")
    assert (alert["type"], alert["details"]["cause"]) == ("quality_alert", "drift")
    assert "sort/classify for default: accuracy was" in alert["details"]["message"]
    assert "certificate drifted" in school.cli("policy", "status").stdout


def test_audits_are_charged_capped_and_change_no_answer(open_school, tickets):
    school = open_school(
        {"floor": {"min_agreement": 0.7, "audit": {"share": 0.5, "max_per_day": 20}}}
    )
    certify(school, tickets)
    assert "Agreement is not accuracy" in school.cli("policy", "status").stdout
    school.engines["frontier"].respond = wrong
    served = [(ticket, school.ask(ticket)[1]) for ticket in (tickets.make() for _ in range(90))]
    assert sum(topic_of(ticket["text"]) != answer for ticket, answer in served) <= 6
    audits = school.sql("SELECT tier, cost_usd FROM finance.charges WHERE purpose = 'audit'")
    assert 16 <= len(audits) <= 20
    assert {(a["tier"], a["cost_usd"]) for a in audits} == {("frontier", Decimal("0.00108"))}
    assert school.value("SELECT audits FROM tierline.setups") == 20
    assert not school.sql(
        "SELECT 1 FROM tierline.steps s JOIN tierline.attempts a ON step_id = s.id "
        "WHERE purpose = 'audit' "
        "AND (escalated OR decision #> '{call_probability,frontier}' <> '0.5')"
    )
    school.learn()
    assert "agreement was" in school.value("SELECT message FROM tierline.quality_alerts")


def test_an_audit_with_no_money_fails_no_task(open_school, tickets):
    school = open_school({"floor": {"min_agreement": 0.7, "audit": {"share": 0.5}}})
    certify(school, tickets)
    answers = [school.ask(tickets.make("login"), budget_usd="0.0000001")[1] for _ in range(20)]
    assert answers.count("login") >= 18
    assert not school.sql("SELECT 1 FROM finance.charges WHERE purpose = 'audit'")


def test_a_loss_is_measured_against_the_strong_tier(open_school, tickets):
    school = open_school({"floor": {"max_loss": 0.2}}, strong=lambda text: "login")
    certify(school, tickets, label=topic_of)
    assert 0.4 < school.floors()[0]["certificate"]["mean_result"] < 0.9
    assert "points above frontier" in school.cli("policy", "status").stdout


def test_a_floor_sets_the_threshold_on_a_models_own_confidence(open_school, tickets):
    def cheap(text):
        return ("billing", 0.3) if "login" in text else (topic_of(text), 0.9)

    rule = {"route": ["cheap", "frontier"], "floor": {"min_accuracy": 0.75, "audit": {"share": 0}}}
    school = open_school(rule, cheap=cheap)
    certify(school, tickets, label=topic_of)
    assert school.floors()[0]["certificate"]["threshold"] == 0.9
    assert teach(school, tickets, 4, ticket={"topic": "delivery"}) == 0
    assert teach(school, tickets, 4, ticket={"topic": "login"}) == 4


def test_a_sorted_file_of_history_certifies_with_no_wait(open_school, tickets, tmp_path):
    school = open_school({"floor": {"min_accuracy": 0.9}})
    rows = [f"{tickets.text(topic)},{topic}" for topic in TOPICS for _ in range(130)]
    path = tmp_path / "history.csv"
    path.write_text("\n".join(["text,label", *rows, "no label,", rows[0][:-7] + "login"]))
    assert "--source census" in school.cli("learned", "import", "classify", path).stderr
    done = school.cli("learned", "import", "classify", path, "--source", "census", "--json")
    assert (done.exit_code, json.loads(done.stdout)["refused"]) == (1, 2)
    assert "history.csv:393: line 2 has the same text with another label" in done.stderr
    again = school.cli("learned", "import", "classify", path, "--source", "census", "--json")
    assert json.loads(again.stdout)["added"] == 0

    assert teach(school, tickets, 3) == 3
    certificate = school.floors()[0]["certificate"]
    trained_on = school.value(
        "SELECT cardinality(example_ids) FROM tierline.learned_versions WHERE number = %s",
        certificate["version"],
    )
    assert trained_on + certificate["results"] == json.loads(done.stdout)["added"]

    assert "imported examples" in school.cli("erase", "--tenant", "default", "--yes").stdout
    assert school.value("SELECT count(*) FROM tierline.examples") == 0
    assert teach(school, tickets, 1) == 1


def test_stored_tasks_teach_a_rule_that_came_after_them(open_school, tickets):
    school = open_school({"route": ["frontier"]}, residency={"abroad": ["us"]})
    teach(school, tickets, 40, label=topic_of)
    teach(school, tickets, 2, data_class="abroad")
    assert "apply such a policy first" in school.cli("learned", "import", "classify").stderr
    rules = [{"route": ["learned", "frontier"], **ACCURACY}]
    (school.folder / "policy.yaml").write_text(json.dumps({"name": "test", "rules": rules}))
    school.configure()
    done = school.cli("learned", "import", "sort/classify", "--json")
    assert json.loads(done.stdout) == {"added": 40, "known": 0, "left_out": 2}
    teach(school, tickets, 3)
    assert school.floors()[0]["state"] == "testing"


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda n: ({"system": f"Today is day {n}."}, "login"), "differ from task to task"),
        (lambda n: ({}, "logn"), "such as 'logn', are none of the step's choices"),
    ],
)
def test_the_status_says_what_stands_in_the_way(open_school, tickets, change, note):
    school = open_school(ACCURACY)
    for number in range(6):
        more, label = change(number)
        school.label(school.ask(tickets.make(**more))[0], label)
    assert note in school.cli("policy", "status").stdout


def test_history_that_tierline_ran_itself_is_no_evidence(open_school, tickets, tmp_path):
    school = open_school(ACCURACY)
    made = [tickets.make() for _ in range(6)]
    for ticket in made:
        school.ask(ticket)
    texts = [ticket["text"] for ticket in made] + [tickets.text("login") + " new"]
    path = tmp_path / "history.csv"
    for source in ("census", "sample"):
        path.write_text("\n".join(["text,label", *(f"{t},{topic_of(t)}" for t in texts)]))
        school.cli("learned", "import", "classify", path, "--source", source)
        school.learn()
        counts = school.floors()[0]["counts"]
        assert (counts["results"], counts["complaints"]) == (1, 6)


def test_steps_that_await_the_strong_tier_fail_no_trial(open_school, tickets):
    school = open_school({"floor": {"min_agreement": 0.7}})
    teach(school, tickets, 40)
    for _ in range(8):
        school.ask(tickets.make())
    in_flight = "UPDATE tierline.examples SET strong_answer = NULL WHERE id > 40"
    school.sql(in_flight)
    school.learn()
    [trial] = school.floors()[0]["trials"]
    assert (trial["state"], trial["results"], trial["awaited"]) == ("testing", 0, 8)


def rows_walked_past(plan):
    """In the primary key. A table as small as a test's may rightly be read whole instead."""
    own = plan.get("Rows Removed by Filter", 0) if plan.get("Index Name") == "examples_pkey" else 0
    return own + sum(map(rows_walked_past, plan.get("Plans", [])))


def test_training_walks_past_no_other_learners_examples(open_school, tickets, monkeypatch):
    school = open_school(ACCURACY, learning={"max_examples": 100})
    teach(school, tickets, 40, label=topic_of)
    teach(school, tickets, 1, tenant="busy")
    # Enough of its own that a walk back through all examples looks quick, and then the other's.
    for tenant, copies in (("default", 75), ("busy", 5000)):
        school.sql(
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
    school.sql("UPDATE tierline.learners SET busy_until = 'infinity' WHERE tenants = '{busy}'")
    school.sql("ANALYZE tierline.examples")
    rows, walked_past = school.database.rows, {}

    def explaining(query, **values):
        if query.lstrip().startswith("SELECT") and "tierline.examples" in query:
            [explained] = rows(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}", **values)
            walked_past[query] = rows_walked_past(explained["QUERY PLAN"][0]["Plan"])
        return rows(query, **values)

    monkeypatch.setattr(school.database, "rows", explaining)
    school.trainer.run_pending()
    assert school.value("SELECT max(number) FROM tierline.learned_versions") == 2
    assert [query for query, count in walked_past.items() if count >= 5000] == []


def test_a_trial_does_not_outlive_its_first_steps(open_school, tickets):
    school = open_school(ACCURACY, retention={"content": "1d"})
    teach(school, tickets, 35, label=topic_of)
    school.sql("UPDATE tierline.trials SET opened_at = now() - interval '25 hours'")
    teach(school, tickets, 1)
    assert school.floors()[0]["trials"][0]["why"] == "its first steps expired"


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


def test_a_misnamed_label_and_a_barred_strong_tier_are_pointed_out(open_school, tickets):
    school = open_school(ACCURACY, residency={"pii": ["onprem"]})
    # Before any task has run there is no name to hold it against.
    task = submit(
        school.database, school.project, Submission(workflow="sort", input=tickets.make())
    )
    school.outcome(task.id, step="clasify", label="login", source="census")
    school.run_queued()
    assert "labels for 'clasify' are not used" in school.cli("policy", "status").stdout
    assert "pii" in school.cli("policy", "check").stdout


def test_a_complaint_neither_changes_a_sampled_label_nor_its_turn(open_school, tickets):
    school = open_school(ACCURACY)
    task_id, _ = school.ask(tickets.make("login"))
    query = "SELECT label, label_source, change FROM tierline.examples"
    school.label(task_id, "login", "sample")
    sampled = school.sql(query)
    school.label(task_id, "billing", "complaint")
    assert school.sql(query) == sampled
    school.label(task_id, "delivery", "sample")
    assert school.value(query) == "delivery"
