"""The invariants. Each check takes the evidence, and yields whatever breaks its promise."""

from collections import Counter
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from tests.faults.evidence import grouped
from tests.faults.load import CAPPED_TENANT

GOES_ON_WITHIN_S = 30
# So the 30 s are for the default lease, and a shorter one must do better.
_LEASE_OF_THE_PROMISE_S = 20
MOST_GROWTH = 0.05
_DEADLY = ("killer", "hanger", "wedger")
_UNHEARD = ("timeout", "connection_lost", "cut_stream")
_ENDINGS = ("completed", "failed", "cancelled")


def every_task_ended_once(evidence):
    tasks = grouped(evidence.tasks, "key")
    endings = Counter(event["key"] for event in evidence.events if event["type"] in _ENDINGS)
    for key in evidence.lost_messages:
        yield f"the message {key} never became a task"
    for key in tasks.keys() - evidence.accepted.keys():
        yield f"{key} was never accepted"
    for key, accepted in evidence.accepted.items():
        if [task["id"] for task in tasks[key]] != [accepted["id"]]:
            yield f"{key} is stored {len(tasks[key])} times, or under another id"
        elif endings[key] != 1 or tasks[key][0]["state"] not in _ENDINGS:
            yield f"{key} is {tasks[key][0]['state']}, and ended {endings[key]} times"


def only_deadly_tasks_were_set_aside(evidence):
    for task in evidence.tasks:
        accepted = evidence.accepted.get(task["key"], {})
        cause = (task["error"] or task["state"]).partition(":")[0]
        allowed = ["RunnerCrashed" if accepted.get("workflow") in _DEADLY else "completed"]
        if accepted.get("tenant") == CAPPED_TENANT:
            allowed.append("BudgetExceeded")
            if cause == "BranchesFailed" and "with BudgetExceeded" in task["error"]:
                continue
        if accepted.get("may_be_cancelled"):
            allowed.append("cancelled")
        if cause not in allowed:
            yield f"{task['key']} should be {allowed[0]}, and is {task['error'] or task['state']}"


def no_finished_step_ran_again(evidence):
    results = grouped(evidence.results, "key", "step")
    for (key, step), seen in results.items():
        if any(result["result"] != seen[0]["result"] for result in seen):
            yield f"{step} of {key} gave its workflow two results"
    for task in (task for task in evidence.tasks if task["state"] == "completed"):
        steps = evidence.accepted.get(task["key"], {"input": {"steps": []}})["input"]["steps"]
        seen = {step: result["result"] for step in steps for result in results[task["key"], step]}
        if task["output"] != seen or len(seen) < len(steps):
            yield f"the output of {task['key']} is not what its steps gave"
    for (key, _), calls in grouped(evidence.calls, "key", "step").items():
        if len({call.get("once_key") for call in calls}) > 1:
            yield f"the tool of {key} had two idempotency keys"
    for call in late_calls(evidence):
        if not _was_under_way_at_a_freeze(call, evidence):
            yield f"{call['step']} of {call['key']} was called after it had finished"
    for attempt_id, generations in grouped(evidence.generations, "attempt_id").items():
        if len(generations) > 1:
            yield f"model workers answered attempt {attempt_id} {len(generations)} times"


def late_calls(evidence):
    finishes = grouped(evidence.results + evidence.steps, "key", "step")
    return [
        call
        for call in evidence.calls
        if any(call["at_s"] > finish["at_s"] for finish in finishes[call["key"], call["step"]])
    ]


def _was_under_way_at_a_freeze(call, evidence):
    """Nothing can stop a runner that froze between its last check and the call.

    One that a trap froze after the hold had that check still to make.
    """
    has_trap = "trap" in evidence.accepted[call["key"]]["input"]
    return not has_trap and any(
        attempt["began_s"] < freeze["since_s"] and 0 < call["at_s"] - freeze["until_s"] < 5
        for attempt in evidence.attempts
        if attempt["span_id"] == call.get("span_id")
        for freeze in evidence.freezes
        if freeze["pid"] == call.get("pid", freeze["pid"])
    )


def no_hold_is_left(evidence):
    for holder in evidence.tasks + evidence.accounts:
        if holder["held_usd"]:
            yield f"{holder['id']} still holds ${holder['held_usd']}"
    for attempt in evidence.attempts:
        if attempt["state"] == "open":
            yield f"attempt {attempt['id']} is still open"


def capped_bill_usd(evidence):
    keys = {key for key, task in evidence.accepted.items() if task["tenant"] == CAPPED_TENANT}
    return sum(call["usd"] for call in evidence.calls if call["key"] in keys)


def no_cap_was_passed(evidence):
    if (billed_usd := capped_bill_usd(evidence)) > evidence.cap_usd:
        yield f"${billed_usd} was billed under a cap of ${evidence.cap_usd}"
    if not any((task["error"] or "").startswith("BudgetExceeded") for task in evidence.tasks):
        yield "the cap was never reached, so it was not tested"


def each_billed_call_has_one_charge(evidence):
    calls, charges = grouped(evidence.calls, "span_id"), grouped(evidence.charges, "span_id")
    attempts = {attempt["span_id"]: attempt for attempt in evidence.attempts}
    generated = {generation["attempt_id"] for generation in evidence.generations}
    on_hardware = {i for i, attempt in attempts.items() if attempt["id"] in generated}
    for span_id in calls.keys() | charges.keys() | on_hardware:
        billed, posted = calls[span_id], charges[span_id]
        firsts = sum(charge["kind"] != "correction" for charge in posted)
        if span_id in on_hardware or (posted and posted[0]["tier"] == "local"):
            if firsts != 1:
                yield f"local call {span_id} has {firsts} charges"
            continue
        billed_usd = sum(call["usd"] for call in billed)
        posted_usd = sum(charge["cost_usd"] for charge in posted)
        if len(billed) > 1 or firsts != 1:
            yield f"call {span_id} was billed {len(billed)} times, and has {firsts} charges"
        elif posted[-1]["basis"] != "estimated" and posted_usd != billed_usd:
            yield f"call {span_id} was billed ${billed_usd}, and charged ${posted_usd} as exact"
        elif posted_usd < billed_usd:
            yield f"call {span_id} was billed ${billed_usd}, and estimated at only ${posted_usd}"
        elif posted[-1]["basis"] == "estimated":
            attempt = attempts[span_id]
            if attempt["state"] != "lost" and attempt["error_code"] not in _UNHEARD:
                yield f"call {span_id} is an estimate, though its end was heard"
            if posted_usd > attempt["hold_usd"]:
                yield f"call {span_id} was estimated at ${posted_usd}, above its worst case"


class Recovery(NamedTuple):
    name: str
    took_s: float
    since_outage_s: float | None
    """If Postgres was away meanwhile: since it came back."""


def _recovery(evidence, name, since_s, until_s):
    backs_s = [
        back_s for gone_s, back_s in evidence.outages_s if gone_s < until_s and back_s > since_s
    ]
    return Recovery(name, until_s - since_s, until_s - max(backs_s) if backs_s else None)


def runner_recoveries(evidence):
    """For each task that lost its runner: from the loss until its workflow ran again.

    A task that lost a second runner meanwhile, or must wait to run alone, counts until its claim.
    One that the steady runner cannot take counts until it is queued, as all others may be down.
    """
    losses = grouped(evidence.losses + evidence.exits, "pid")
    events = grouped(evidence.events, "key")
    for key, runs in grouped(evidence.runs, "key").items():
        lapses_s = [e["at_s"] for e in events[key] if e["reason"] == "its runner was lost"]
        claims_s = [e["at_s"] for e in events[key] if e["type"] == "started"]
        for before, after in pairwise(runs):
            since_s, until_s = before["at_s"], after["at_s"]
            lapse_s = min((at_s for at_s in lapses_s if since_s < at_s < until_s), default=0)
            lost_s = [at["at_s"] for at in losses[before["pid"]] if since_s < at["at_s"] < lapse_s]
            # With a claim in between, it had left that runner before the loss.
            if lost_s and not any(since_s < at_s < lapse_s for at_s in claims_s):
                if evidence.accepted[key]["workflow"] != "ordinary":
                    until_s = lapse_s
                elif sum(at_s < until_s for at_s in lapses_s) > 1:
                    until_s = min(at_s for at_s in claims_s if at_s > lapse_s)
                yield _recovery(evidence, key, min(lost_s), until_s)


def model_worker_recoveries(evidence):
    """For each call that lost its model worker: from the loss until its runner gave the call up."""
    losses, attempts = grouped(evidence.losses, "pid"), grouped(evidence.attempts, "id")
    for generation in evidence.generations:
        for attempt in attempts[generation["attempt_id"]]:
            for loss in losses[generation["pid"]]:
                if generation["at_s"] < loss["at_s"] < (attempt["ended_s"] or 0):
                    yield _recovery(evidence, attempt["id"], loss["at_s"], attempt["ended_s"])


def lost_workers_tasks_went_on(evidence):
    sooner_s = max(_LEASE_OF_THE_PROMISE_S - evidence.lease_s, 0) / 2
    recoveries = [
        *((each, GOES_ON_WITHIN_S - sooner_s) for each in runner_recoveries(evidence)),
        *((each, GOES_ON_WITHIN_S) for each in model_worker_recoveries(evidence)),
    ]
    if not recoveries:
        yield "no task lost its worker, so this was not tested"
    for (name, took_s, since_outage_s), most_s in recoveries:
        seconds = took_s if since_outage_s is None else since_outage_s
        if seconds > most_s:
            yield f"{name} went on only after {seconds:.1f} s"


def doctor_found_nothing(evidence):
    if all(examination["skipped"] for examination in evidence.examinations):
        yield "the invariants were never all checked under load"
    for examination in evidence.examinations:
        yield from examination["alarms"]
    if evidence.doctor["status"]:
        yield evidence.doctor["output"]


def every_kind_of_fault_landed(evidence):
    for name in set(evidence.planned_faults) - set(evidence.faults):
        yield f"never landed: {name}"


def steady_workers_worked_throughout(evidence):
    for ending in evidence.exits:
        if ending["name"].startswith("steady"):
            yield f"the {ending['name']} exited with status {ending['status']}"
    since_s, until_s = evidence.load_s
    late_s = until_s - max((until_s - since_s) / 4, 30)
    at_work = {
        note["pid"] for note in evidence.runs + evidence.generations if note["at_s"] > late_s
    }
    for name, pid in evidence.steady_pids.items():
        if pid not in at_work and "API" not in name:
            yield f"the {name} had stopped taking work"


def memory_by_quarter_mib(evidence, name):
    since_s, until_s = evidence.load_s
    quarters = [[], [], [], []]
    for at_s, mib in evidence.memory_mib[name]:
        if since_s <= at_s < until_s:
            quarters[int(4 * (at_s - since_s) / (until_s - since_s))].append(mib)
    return [median(quarter) for quarter in quarters]


def memory_stayed_flat(evidence):
    """Of the processes that lived throughout. The first quarter is for warming up."""
    for name in evidence.never_restarted:
        _, early_mib, _, late_mib = memory_by_quarter_mib(evidence, name)
        if late_mib > early_mib * (1 + MOST_GROWTH):
            yield f"the {name} grew from {early_mib:.0f} to {late_mib:.0f} MiB"


CHECKS = (
    every_task_ended_once,
    only_deadly_tasks_were_set_aside,
    no_finished_step_ran_again,
    no_hold_is_left,
    no_cap_was_passed,
    each_billed_call_has_one_charge,
    lost_workers_tasks_went_on,
    doctor_found_nothing,
    every_kind_of_fault_landed,
    steady_workers_worked_throughout,
)
LONG_RUN_CHECKS = (*CHECKS, memory_stayed_flat)
