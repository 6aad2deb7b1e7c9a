"""The submitter, and its own list of the tasks that Tierline said it had accepted."""

import itertools
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from random import Random

from tierline.base.errors import Conflict, Unavailable

CAPPED_TENANT = "capped"
CAPPED_SHARE = 0.1
_SHARE_WITH_STEP = {
    "ask": 1,
    "effect": 0.8,
    "hard": 0.15,
    "sleep": 0.03,
    "signal": 0.03,
    "pair": 0.03,
    "local": 0.025,
}
_CANCELLED_SHARE = 0.02


class Load:
    def __init__(self, clients, seed, stopping):
        self.accepted = {}
        self._clients = itertools.cycle(clients)
        self._seed = seed
        self._stopping = stopping
        self._extras = itertools.count()

    def run(self, tasks, per_s, has_more_faults):
        """Submits that many, and goes on for as long as the faults do."""
        started_s = time.monotonic()
        later = defaultdict(list)
        for number in itertools.count():
            is_stopped = self._stopping.wait(max(started_s + number / per_s - time.monotonic(), 0))
            if is_stopped or (number >= tasks and not has_more_faults()):
                break
            random = Random(f"{self._seed}/{number}")
            submission = _draw(random, number)
            key = self.submit(submission)
            # Before, during or after the task's run, as it falls.
            if "signal" in submission["input"]["steps"]:
                later[number + random.randrange(6)].append((self._signal, key))
            elif random.random() < _CANCELLED_SHARE:
                later[number + random.randrange(3)].append((self._cancel, key))
            self._follow_up(later.pop(number, []))
        self._follow_up(itertools.chain(*later.values()))

    def _follow_up(self, jobs):
        for act, key in jobs:
            self._insist(partial(act, key))

    def _signal(self, key, client):
        client.task(self.accepted[key]["id"]).signal("go", key, id=key)

    def _cancel(self, key, client):
        self.accepted[key]["may_be_cancelled"] = True
        with suppress(Conflict):
            client.task(self.accepted[key]["id"]).cancel()

    def extra(self, workflow, steps, work_s=0, **more):
        return _submission(f"extra-{next(self._extras)}", workflow, "extra", steps, work_s, **more)

    def submit_extra(self, *arguments, **options):
        return self.submit(self.extra(*arguments, **options))

    def submit(self, submission):
        if handle := self._insist(lambda client: client.submit(**submission)):
            self.accepted[submission["key"]] = submission | {"id": handle.id}
        return submission["key"]

    def _insist(self, request):
        while not self._stopping.is_set():
            try:
                return request(next(self._clients))
            except Unavailable:
                time.sleep(0.1)
        return None


def _draw(random, number):
    steps = [step for step, share in _SHARE_WITH_STEP.items() if random.random() < share]
    random.shuffle(steps)
    tenant = CAPPED_TENANT if random.random() < CAPPED_SHARE else random.choice("abc")
    # Some take time, so that a fault finds calls in flight.
    work_s = random.choice([0, 0, 0, 0.5])
    return _submission(f"task-{number}", "ordinary", tenant, steps, work_s)


def _submission(key, workflow, tenant, steps, work_s, **more):
    job = {"key": key, "steps": steps, "work_s": work_s, **more}
    return {"workflow": workflow, "input": job, "key": key, "tenant": tenant}
