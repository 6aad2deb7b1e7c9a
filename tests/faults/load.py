"""The submitter, and its own list of the tasks that Tierline said it had accepted."""

import itertools
import time
from random import Random

from tierline.errors import Unavailable

CAPPED_TENANT = "capped"
CAPPED_SHARE = 0.1
_SHARE_WITH_STEP = {"ask": 1, "effect": 0.8, "hard": 0.15, "sleep": 0.03, "local": 0.015}


class Load:
    def __init__(self, client, seed, stopping):
        self.accepted = {}
        self._client = client
        self._seed = seed
        self._stopping = stopping
        self._extras = itertools.count()

    def run(self, tasks, per_s, has_more_faults):
        """Submits that many, and goes on for as long as the faults do."""
        started_s = time.monotonic()
        for number in itertools.count():
            is_stopped = self._stopping.wait(max(started_s + number / per_s - time.monotonic(), 0))
            if is_stopped or (number >= tasks and not has_more_faults()):
                return
            random = Random(f"{self._seed}/{number}")
            steps = [step for step, share in _SHARE_WITH_STEP.items() if random.random() < share]
            # More at first, so that the model workers' caches fill early.
            if number < tasks / 5 and "local" not in steps and random.random() < 0.05:
                steps.append("local")
            random.shuffle(steps)
            tenant = CAPPED_TENANT if random.random() < CAPPED_SHARE else random.choice("abc")
            # Some take time, so that a fault finds calls in flight.
            work_s = random.choice([0, 0, 0, 0.5])
            self.submit(_submission(f"task-{number}", "ordinary", tenant, steps, work_s))

    def extra(self, workflow, steps, work_s=0, **more):
        return _submission(f"extra-{next(self._extras)}", workflow, "extra", steps, work_s, **more)

    def submit_extra(self, *arguments, **options):
        return self.submit(self.extra(*arguments, **options))

    def submit(self, submission):
        while not self._stopping.is_set():
            try:
                task_id = self._client.submit(**submission).id
                self.accepted[submission["key"]] = submission | {"id": task_id}
                break
            except Unavailable:
                time.sleep(0.1)
        return submission["key"]


def _submission(key, workflow, tenant, steps, work_s, **more):
    job = {"key": key, "steps": steps, "work_s": work_s, **more}
    return {"workflow": workflow, "input": job, "key": key, "tenant": tenant}
