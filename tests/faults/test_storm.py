"""A short storm with every kind of fault, and proof that each check of it can fail."""

import pickle
from decimal import Decimal
from unittest.mock import patch

import pytest

from tests.faults import checks
from tests.faults.storm import Size, Storm
from tierline.config.model import RunnerSettings
from tierline.local import postgres

SHORT = Size(
    tasks=150,
    rounds=1,
    duration_s=15,
    give_up_s=300,
    is_long=False,
    lease_s=2,
    step_timeout_s=2,
    tier_timeout_s=2,
    outage_s=0.2,
    doctor_every_s=1,
)


pytestmark = pytest.mark.timeout(SHORT.give_up_s + 180)


@pytest.fixture(scope="module")
def evidence(tmp_path_factory):
    # No machine crashes here, and syncing would make each restart of Postgres slow.
    with (
        patch.dict(postgres._SETTINGS, fsync="off"),
        Storm(tmp_path_factory.mktemp("storm"), SHORT, seed=1) as storm,
    ):
        return storm.run()


@pytest.mark.parametrize("check", checks.CHECKS)
def test_the_invariant_holds(evidence, check):
    assert list(check(evidence)) == []


def test_the_default_lease_leaves_time_to_go_on():
    assert RunnerSettings().lease + 10 <= checks.GOES_ON_WITHIN_S


def first(rows, **wanted):
    return next(row for row in rows if wanted.items() <= row.items())


def exact_charge(evidence):
    return first(evidence.charges, kind="model", basis="computed")


def repeat(rows, row, **changes):
    rows.append(row | changes)


def shrink_estimates(evidence):
    for charge in evidence.charges:
        charge["cost_usd"] /= 100 if charge["basis"] == "estimated" else 1


def recover_late(evidence):
    task = {"key": "slow", "pid": -1, "type": "requeued", "reason": "its runner was lost"}
    evidence.accepted["slow"] = {"workflow": "ordinary"}
    evidence.runs += [task | {"at_s": 0}, task | {"at_s": 32}]
    evidence.losses.append(task | {"at_s": 1})
    evidence.events.append(task | {"at_s": 21})


def answer_late(evidence):
    generation = evidence.generations[0]
    evidence.outages_s.clear()
    evidence.losses.append(generation | {"at_s": generation["at_s"] + 1})
    first(evidence.attempts, id=generation["attempt_id"])["ended_s"] = generation["at_s"] + 32


def leak(evidence):
    evidence.load_s = (0, 100)
    evidence.memory_mib = {"steady runner": [(at_s, 100 + at_s / 5) for at_s in range(100)]}


def blame_a_bystander(evidence):
    first(evidence.tasks, state="completed").update(state="failed", error="RunnerCrashed: no")


def spare_the_deadly(evidence):
    key = first(evidence.accepted.values(), workflow="hanger")["key"]
    first(evidence.tasks, key=key).update(error="ToolError: no")


# By check: what it must say, and how to falsify the evidence.
FORGERIES = {
    checks.every_task_ended_once: {
        "stored 0 times": lambda e: e.tasks.pop(),
        "stored 2 times": lambda e: repeat(e.tasks, e.tasks[0], id="another"),
        "ended 2 times": lambda e: repeat(e.events, first(e.events, type="completed")),
        "is running": lambda e: e.tasks[0].update(state="running"),
        "never became a task": lambda e: e.lost_messages.append("key"),
        "never accepted": lambda e: e.accepted.popitem(),
    },
    checks.only_deadly_tasks_were_set_aside: {
        "should be completed": blame_a_bystander,
        "should be RunnerCrashed": spare_the_deadly,
    },
    checks.no_finished_step_ran_again: {
        "two results": lambda e: repeat(e.results, e.results[0], result="another"),
        "not what its steps gave": lambda e: first(e.tasks, state="completed").update(output={}),
        "after it had finished": lambda e: repeat(e.calls, e.results[0], at_s=float("inf")),
        "two idempotency keys": lambda e: repeat(e.calls, e.calls[-1], once_key="another"),
        "answered attempt": lambda e: repeat(e.generations, e.generations[0]),
    },
    checks.no_hold_is_left: {
        "still holds $1": lambda e: e.tasks[0].update(held_usd=1),
        "still holds $2": lambda e: e.accounts[0].update(held_usd=2),
        "still open": lambda e: e.attempts[0].update(state="open"),
    },
    checks.no_cap_was_passed: {
        "under a cap": lambda e: repeat(
            e.calls, first(e.accepted.values(), tenant="capped"), usd=e.cap_usd
        ),
        "never reached": lambda e: e.tasks.clear(),
    },
    checks.each_billed_call_has_one_charge: {
        "has 0 charges": lambda e: e.charges.remove(exact_charge(e)),
        "has 2 charges": lambda e: repeat(e.charges, exact_charge(e)),
        "billed 2 times": lambda e: repeat(e.calls, e.calls[0]),
        "billed $0,": lambda e: repeat(e.charges, exact_charge(e), span_id="never made"),
        "as exact": lambda e: repeat(
            e.charges, exact_charge(e), kind="correction", cost_usd=Decimal("1e-12")
        ),
        "estimated at only": shrink_estimates,
        "above its worst case": lambda e: [attempt.update(hold_usd=0) for attempt in e.attempts],
        "its end was heard": lambda e: exact_charge(e).update(basis="estimated"),
        "local call": lambda e: repeat(e.charges, first(e.charges, tier="local", kind="hardware")),
    },
    checks.lost_workers_tasks_went_on: {
        "slow went on only after 31": recover_late,
        "went on only after 31": answer_late,
        "not tested": lambda e: (e.losses.clear(), e.exits.clear()),
    },
    checks.doctor_found_nothing: {
        "an alarm": lambda e: e.examinations[0]["alarms"].append("an alarm"),
        "never all checked": lambda e: [each.update(skipped=1) for each in e.examinations],
        "FAIL": lambda e: e.doctor.update(status=1, output="FAIL"),
    },
    checks.every_kind_of_fault_landed: {"empty Redis": lambda e: e.faults.remove("empty Redis")},
    checks.steady_workers_worked_throughout: {
        "exited": lambda e: repeat(e.exits, e.exits[0], name="steady runner"),
        "stopped taking work": lambda e: e.runs.clear(),
    },
    checks.memory_stayed_flat: {"grew": leak},
}


@pytest.mark.parametrize("check", checks.LONG_RUN_CHECKS)
def test_the_check_can_fail(evidence, check):
    for complaint, forge in FORGERIES[check].items():
        forge(forged := pickle.loads(pickle.dumps(evidence)))
        assert any(complaint in problem for problem in check(forged)), complaint
