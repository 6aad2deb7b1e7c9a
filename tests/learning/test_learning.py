"""The learned tier with no floor: what teaches it, when it abstains, and its versions."""

import io
import json
import zlib

import numpy as np
import pytest

from tests.learning.tickets import ROUTE, TOPICS, teach, topic_of
from tierline.base.errors import ConfigError
from tierline.learning.learners import input_text
from tierline.retention.expiry import expire


def last_attempts(rig):
    return rig.sql(
        "SELECT tier, state, problem, score FROM tierline.attempts WHERE task_id = ("
        "SELECT id FROM tierline.tasks ORDER BY submitted_at DESC LIMIT 1) ORDER BY started_at"
    )


def versions(rig, *flags):
    return json.loads(rig.cli("learned", "list", "--json", *flags).stdout)[0]["versions"]


def test_it_takes_over_from_the_strong_tier_and_is_charged_its_time(open_rig, tickets):
    rig = open_rig()
    assert teach(rig, tickets, 30) == 30
    ticket = tickets.make("login")
    task_id, answer = rig.ask(ticket)
    assert answer == "login"
    assert [(a["tier"], a["state"]) for a in last_attempts(rig)] == [("learned", "accepted")]
    [charge] = rig.sql("SELECT * FROM finance.charges WHERE task_id = %s", task_id)
    assert (charge["kind"], float(charge["cost_usd"])) == ("hardware", 0.04 * 9 / 3_600_000)
    assert teach(rig, tickets, 20) <= 2
    weights = rig.value("SELECT weights FROM tierline.learned_versions LIMIT 1")
    assert all(array.dtype != object for array in np.load(io.BytesIO(weights)).values())


def test_with_no_floor_or_threshold_it_learns_and_never_serves(open_rig, tickets):
    rig = open_rig({})
    assert teach(rig, tickets, 30) + teach(rig, tickets, 5) == 35
    learned, _ = last_attempts(rig)
    assert learned["score"] > 0.6 and "`floor`" in learned["problem"]
    shares = []
    for more in ({"min_confidence": 0.6}, {}):
        rules = [ROUTE | {"repairs": 1} | more]
        (rig.folder / "new.yaml").write_text(json.dumps({"name": "new", "rules": rules}))
        replayed = json.loads(rig.cli("policy", "replay", "new.yaml", "--json").stdout)
        shares.append(replayed["tier_mix"]["frontier"]["candidate"]["value"])
    assert shares[0] < shares[1] == 1


def test_it_abstains_on_unfamiliar_input_and_is_never_given_an_open_step(open_rig, tickets):
    rig = open_rig(strong=lambda text: topic_of(text) if "-" in text else "billing")
    teach(rig, tickets, 40)
    for text in ("nothing like those at all", " "):
        rig.ask({"text": text, "choices": TOPICS})
        learned, frontier = last_attempts(rig)
        assert "unlike what it has seen" in learned["problem"]
        assert (learned["score"], frontier["state"]) == (0, "accepted")
    rig.ask({"text": tickets.text("login")})
    assert [attempt["tier"] for attempt in last_attempts(rig)] == ["frontier"]


def test_no_version_serves_on_one_answer_or_on_answers_that_it_cannot_predict(open_rig, tickets):
    rig = open_rig()
    teach(rig, tickets, 32, ticket={"topic": "login"}, tenant="one")
    rig.engines["frontier"].respond = lambda text: TOPICS[zlib.crc32(text.encode()) % 3]
    teach(rig, tickets, 32, tenant="two")
    assert rig.value("SELECT count(*) FROM tierline.learned_versions") == 0


def test_only_the_last_of_several_turns_is_read():
    turns = [("system", "Sort."), ("user", "shown"), ("assistant", "login"), ("user", "asked")]
    assert input_text([{"role": role, "content": text} for role, text in turns]) == "asked"


def test_labels_outrank_the_strong_tier(open_rig, tickets):
    swapped = {"billing": "login", "login": "billing", "delivery": "delivery"}
    rig = open_rig(strong=lambda text: swapped[topic_of(text)])
    teach(rig, tickets, 30, label=topic_of, source="complaint")
    assert rig.ask(tickets.make("billing"))[1] == "billing"
    assert versions(rig)[0]["taught_by"] == {"name": 3, "label": 30}


def test_examples_teach_before_any_answer_does(open_rig, tickets, tmp_path):
    rows = [f"{tickets.text(topic)},{topic.upper()}" for topic in TOPICS * 10]
    (tmp_path / "examples.csv").write_text("\n".join(["message,label", *rows]))
    examples = {"sort/classify": {"file": "examples.csv", "text": "message"}}
    rig = open_rig(learning={"examples": examples})
    teach(rig, tickets, 3, ticket={"topic": "login"})
    assert rig.ask(tickets.make("delivery"))[1] == "delivery"
    assert [attempt["tier"] for attempt in last_attempts(rig)] == ["learned"]

    rig.configure(learning={"examples": {"classify": "examples.csv"}})
    with pytest.raises(ConfigError, match=r"tierline.yaml:\d+.*no column 'text'.*`text: HEADER`"):
        rig.project.check()


def test_a_new_label_or_prompt_goes_to_the_strong_tier_until_it_is_learned(open_rig, tickets):
    rig = open_rig()
    teach(rig, tickets, 30)
    wider = {"choices": [*TOPICS, "fraud"]}
    assert teach(rig, tickets, 40, ticket=wider) == 40
    assert rig.ask(tickets.make("fraud", **wider))[1] == "fraud"
    assert last_attempts(rig)[-1]["tier"] == "learned"

    swapped = {"billing": "login", "login": "billing", "delivery": "delivery"}
    rig.engines["frontier"].respond = lambda text: swapped[topic_of(text)]
    reworded = {"system": "Billing and login have swapped."}
    assert teach(rig, tickets, 30, ticket=reworded) == 30
    assert rig.ask(tickets.make("billing", **reworded))[1] == "login"
    assert last_attempts(rig)[-1]["tier"] == "learned"


def test_another_embedding_model_starts_from_the_same_examples(open_rig, tickets):
    rig = open_rig(residency={"pii": ["onprem", "us"]})
    teach(rig, tickets, 30)
    rig.ask({"text": "login-1 private", "choices": TOPICS}, data_class="pii")
    rig.configure(residency={"pii": ["us"]})
    embedding = rig.engines["learned"]
    plain, embedding.weights = embedding.embed, "reversed"
    embedding.embed = lambda texts: plain(texts)[:, ::-1]
    assert teach(rig, tickets, 1) == 1
    assert versions(rig)[0]["taught_by"]["teacher"] >= 30
    assert rig.value("SELECT embedder FROM tierline.examples WHERE id = 31") == "words"
    assert teach(rig, tickets, 10) <= 1


def test_an_unreadable_version_fails_no_task_and_is_replaced(open_rig, tickets):
    rig = open_rig()
    teach(rig, tickets, 30)
    rig.sql("UPDATE tierline.learned_versions SET weights = 'rubbish'")
    assert rig.ask(tickets.make("login"))[1] == "login"
    rig.learn()
    assert [version["state"] for version in versions(rig)] == ["ready", "withdrawn"]


def test_tenants_share_a_model_only_where_the_config_says_so(open_rig, tickets):
    rig = open_rig(learning={"share": [["acme", "globex"]]})
    teach(rig, tickets, 30, tenant="acme")
    assert teach(rig, tickets, 5, tenant="globex") <= 1
    assert teach(rig, tickets, 2, tenant="initech") == 2
    rig.configure(learning={})
    assert teach(rig, tickets, 2, tenant="globex") == 2


def test_the_training_set_is_bounded(open_rig, tickets):
    rig = open_rig(learning={"max_examples": 100})
    teach(rig, tickets, 110)
    assert 90 < sum(versions(rig)[0]["taught_by"].values()) <= 100


def test_erased_content_leaves_the_examples_and_every_version(open_rig, tickets):
    rig = open_rig()
    task_id, _ = rig.ask(tickets.make("login") | {"text": "login-1 login-2 secret"})
    teach(rig, tickets, 30)
    assert rig.cli("erase", "--task", task_id, "--yes").exit_code == 0
    assert not rig.sql("SELECT 1 FROM tierline.examples WHERE text LIKE '%%secret%%'")
    assert [(v["state"], v["size_bytes"]) for v in versions(rig)] == [("withdrawn", None)]
    assert teach(rig, tickets, 1) == 1
    assert versions(rig)[0]["state"] == "ready"

    rig.configure(retention={"content": "1d"})
    rig.sql("UPDATE tierline.tasks SET finished_at = finished_at - interval '2 days'")
    expire(rig.database)
    assert rig.value("SELECT count(*) FROM tierline.examples") == 0
    assert rig.value("SELECT count(*) FROM tierline.setups") == 0
    assert rig.value("SELECT count(weights) FROM tierline.learned_versions") == 0


def test_a_rollback_holds_until_training_is_resumed(open_rig, tickets):
    rig = open_rig()
    teach(rig, tickets, 30, label=topic_of)
    teach(rig, tickets, 80, label=lambda text: "login" if "billing" in text else topic_of(text))
    assert rig.ask(tickets.make("billing"))[1] == "login"

    done = rig.cli("learned", "rollback", "classify")
    assert "sort/classify for default is back at version 1" in done.stdout
    teach(rig, tickets, 10, label=topic_of)
    assert rig.ask(tickets.make("billing"))[1] == "billing"
    assert [v["state"] for v in versions(rig)] == ["rolled back", "ready"]
    assert "training is paused" in rig.cli("learned", "list").stdout
    assert "those that are: 2, 1" in rig.cli("learned", "rollback", "classify", 9).stderr
    assert "sort/classify" in rig.cli("learned", "rollback", "sort/clasify").stderr

    rig.cli("learned", "resume", "classify")
    rig.learn()
    assert [v["state"] for v in versions(rig)] == ["ready", "rolled back", "ready"]


def test_with_its_worker_down_the_strong_tier_answers_and_training_says_why(open_rig, tickets):
    rig = open_rig()
    for _ in range(3):
        rig.ask(tickets.make())
    rig.engines["learned"].is_down = True
    assert teach(rig, tickets, 2) == 2
    assert "held up: no model worker is alive" in rig.cli("learned", "list").stdout


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"floor": {"min_accuracy": 90}}, "write 90% as 0.9"),
        ({"floor": {"min_accuracy": 0.9, "max_loss": 0.1}}, "exactly one of"),
        ({"floor": {"min_accuracy": 0.9}, "min_confidence": 0.5}, "remove `min_confidence`"),
        ({"floor": {"min_accuracy": 0.9}, "route": ["learned"]}, "between two tiers"),
        ({"floor": {"min_accuracy": 0.9}, "route": ["cheap", "learned"]}, "put it first"),
        ({"gate": {"tier": "cheap"}, "route": ["cheap", "frontier"]}, "`engine: learned`"),
        ({"judge": {"tier": "learned"}}, "cannot judge"),
        ({"fallback": {"frontier": ["learned"]}}, "cannot be a fallback"),
        ({"floor": {"max_loss": 0.1}, "compare": "("}, "no regular expression"),
    ],
)
def test_a_mistaken_rule_is_refused_with_its_fix(open_rig, rule, message):
    with pytest.raises(ConfigError, match=rf"policy.yaml:\d+.*{message}"):
        open_rig(rule)
