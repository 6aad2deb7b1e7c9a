"""Every kind of fault. Each takes the storm, strikes, and gives a way to tell that it landed."""

import os
import signal
import time
from functools import partial

from tests.faults.provider import MISDEEDS
from tierline.db.broker import SUBMIT

_CRASH_POINTS = (
    "after the claim",
    "before a model's hold",
    "after a model's hold",
    "in a model's call",
    "before a model's settle",
    "after a model's settle",
    "before a tool's hold",
    "after a tool's hold",
    "in a tool's call",
    "before a tool's settle",
    "after a tool's settle",
    "before the task's end",
)
_TRAPS = (
    *(("crash", point) for point in _CRASH_POINTS),
    ("freeze", "after a tool's hold"),
    ("freeze", "before a model's settle"),
    ("lose the reply", "after the claim"),
    ("lose the reply", "after a model's hold"),
    ("lose the reply", "after a model's settle"),
    ("lose the reply", "after the task's end"),
    ("send twice", "a request to a model worker"),
)
_INTAKE = "before a message is stored"
_BUSY_RUNNERS = """
    SELECT name FROM tierline.runners r
    WHERE EXISTS (SELECT FROM tierline.tasks WHERE state = 'running' AND runner_id = r.id)
"""


def _done():
    return True


def _spring_trap(trap, storm):
    steps = ["local"] if trap[0] == "send twice" else ["ask", "effect", "hard"]
    marks = []

    def has_sprung():
        return any(mark.exists() for mark in marks)

    # Another fault may carry a task past its trap.
    for _ in range(3):
        key = storm.load.submit_extra("risky", steps, trap=trap)
        marks.append(storm.cluster.folder / f"{key}.sprung")
        if storm.wait_for(has_sprung, 20):
            break
    return has_sprung


def _misbehave(misdeed, storm):
    provider = storm.provider
    before = provider.done[misdeed]
    provider.due.extend([misdeed] * storm.random.randint(2, 8))
    return lambda: provider.done[misdeed] > before


def _strike_runner(number, storm):
    rig = storm.rig
    names = storm.random.sample(rig.runners, len(rig.runners))

    def busy_runner():
        pids = [
            row["name"].split("@")[0].removeprefix("runner-") for row in storm.sql(_BUSY_RUNNERS)
        ]
        awake = (rig.processes[name] for name in names if name not in rig.frozen_since_s)
        if busy := next((process for process in awake if str(process.pid) in pids), None):
            return busy
        storm.load.submit_extra("risky", ["ask", "effect"], work_s=0.5)
        time.sleep(0.3)

    return _strike(storm, storm.wait_for(busy_runner, 60), number)


def _await_generation(storm):
    def busy_worker():
        process, redis = storm.rig.processes["model worker"], storm.cluster.redis
        if "model worker" in storm.rig.frozen_since_s:
            return None
        is_it = f"-{process.pid}@".encode()
        holders = [redis.get(key) or b"" for key in redis.keys("tierline:ticket:*")]
        if any(is_it in holder for holder in holders):
            return process
        if len(holders) < 3 and any(
            is_it in name for name in redis.zrange("tierline:pool:local", 0, -1)
        ):
            storm.load.submit_extra("ordinary", ["local"])

    return storm.wait_for(busy_worker, 60)


def _strike_model_worker(number, storm):
    return _strike(storm, _await_generation(storm), number)


def _kill_redis_in_a_generation(storm):
    process = _await_generation(storm)
    _restart("redis", True, storm)
    return lambda: bool(process)


def _strike(storm, process, number):
    if process:
        storm.losses.append({"pid": process.pid, "at_s": time.time()})
        process.send_signal(number)
    return lambda: bool(process)


def _kill_api(storm):
    storm.rig.processes["API"].kill()
    return _done


def _restart(name, is_killed, storm):
    server = getattr(storm.servers, name)
    with storm.restarting:
        since_s = time.time()
        if is_killed:
            os.kill(server.pid, signal.SIGKILL)
        server.stop()
        time.sleep(storm.size.outage_s)
        server.start()
    if name == "postgres":
        storm.outages_s.append((since_s, time.time()))
    return _done


def _empty_redis(storm):
    storm.wait_for(storm.cluster.redis.flushall)
    return _done


def _submit_twice(storm):
    submissions = [storm.load.extra("ordinary", ["ask", "effect"]) for _ in range(5)]
    with storm.restarting:
        for submission in submissions * 2:
            storm.broker.send(SUBMIT, SUBMIT, **submission)
        _await_messages(storm, submissions)
    return _done


def _crash_in_intake(storm):
    with storm.restarting:
        # The steady runner may take some, and it ignores the trap.
        for _ in range(20):
            sent = storm.load.extra("ordinary", ["ask"], trap=["crash", _INTAKE])
            storm.broker.send(SUBMIT, SUBMIT, **sent)
            _await_messages(storm, [sent])
            if (storm.cluster.folder / f"{sent['key']}.sprung").exists():
                return _done
    return lambda: False


def _await_messages(storm, submissions):
    """Redis must stay up meanwhile: losing it loses the messages that are not yet tasks."""
    for submission in submissions:
        query = f"SELECT FROM tierline.tasks WHERE key = '{submission['key']}'"
        if not storm.wait_for(partial(storm.sql, query), 90):
            storm.lost_messages.append(submission["key"])
        # The broker gives no answer, so this copy is how the submitter learns the task's id.
        storm.load.submit(submission)


def _wake_twice(storm):
    storm.broker.wake_runners(50)
    return _done


def _submit_deadly(workflow, storm):
    storm.load.submit_extra(workflow, ["ask"])
    return _done


# These take four leases to play out, so they come once, at the start.
OPENING = {
    "a task hangs its runner": partial(_submit_deadly, "hanger"),
    "a task kills its runner": partial(_submit_deadly, "killer"),
}
# And these take half a minute each, whatever the lease.
LONG_OPENING = {
    f"crash {_INTAKE}": _crash_in_intake,
    "a task hangs its runner, holding the GIL": partial(_submit_deadly, "wedger"),
}
ROUND = {
    "kill -9 a runner": partial(_strike_runner, signal.SIGKILL),
    "freeze a runner": partial(_strike_runner, signal.SIGSTOP),
    "kill -9 a model worker": partial(_strike_model_worker, signal.SIGKILL),
    "freeze a model worker": partial(_strike_model_worker, signal.SIGSTOP),
    "kill -9 the API": _kill_api,
    "restart Redis": partial(_restart, "redis", False),
    "kill -9 Redis while a model worker answers": _kill_redis_in_a_generation,
    "empty Redis": _empty_redis,
    "restart Postgres": partial(_restart, "postgres", False),
    "kill -9 Postgres": partial(_restart, "postgres", True),
    "send submissions twice": _submit_twice,
    "send wake-ups twice": _wake_twice,
    **{f"have the model server {misdeed}": partial(_misbehave, misdeed) for misdeed in MISDEEDS},
    **{" ".join(trap): partial(_spring_trap, trap) for trap in _TRAPS},
}
