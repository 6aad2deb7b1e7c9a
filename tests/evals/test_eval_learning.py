import json
from unittest.mock import Mock

from tests.learning.tickets import ROUTE, Tickets, teach, topic_of
from tests.support.learning_rig import LearningRig
from tierline.cli import evals as eval_command
from tierline.learning.learners import Certificate, Standing
from tierline.project.policies import load_policy

LEARNING = (
    "SELECT (SELECT count(*) FROM tierline.examples) AS examples, "
    "(SELECT max(change) FROM tierline.examples) AS change, "
    "(SELECT sum(audits) FROM tierline.setups) AS audits"
)


def test_a_floor_serves_an_eval_and_neither_learns_nor_audits(
    shared_servers, tmp_path, monkeypatch
):
    rule = ROUTE | {"floor": {"min_accuracy": 0.7, "audit": {"share": 0.5}}}
    with LearningRig(shared_servers, tmp_path, [rule], topic_of) as rig:
        tickets = Tickets()
        teach(rig, tickets, 30)
        cases = [tickets.make(topic, expected=topic) for topic in ("login", "billing")]
        (tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, cases)))
        rig.configure(evals={"tickets": {"workflow": "sort", "file": "set.jsonl"}})
        rig.leases.renew([])
        monkeypatch.setenv("TIERLINE_BROKER_URL", "unused")
        monkeypatch.setattr(eval_command, "Broker", Mock())

        def run_on_target(seconds):
            version = rig.value("SELECT policy_version FROM tierline.eval_runs ORDER BY id DESC")
            rig.project = Mock(policy=load_policy(rig.database, version))
            rig.run_queued()

        monkeypatch.setattr(eval_command, "time", Mock(sleep=run_on_target))

        def strong_calls(*flags):
            before = rig.engines["frontier"].calls
            [run] = json.loads(rig.cli("eval", "--json", *flags).stdout)["runs"]
            assert run["figures"]["right"] == 2, run
            return rig.engines["frontier"].calls - before

        learned = rig.sql(LEARNING)
        assert strong_calls() == 2
        assert strong_calls("--tier", "learned") == 0

        # Earning a certificate takes 75 tasks.
        standing = rig.learners.standing
        head = rig.value("SELECT cheap_fingerprint FROM tierline.examples")
        rig.learners.standing = lambda *step: Standing(
            standing(*step).version, Certificate(1, 0.01, head)
        )
        assert strong_calls() == 0
        assert rig.sql(LEARNING) == learned
        decision = rig.value(
            "SELECT decision FROM tierline.steps WHERE decision ->> 'certificate' = '1'"
        )
        assert decision["call_probability"]["frontier"] == 0
