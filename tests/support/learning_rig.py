"""Books with a learned tier: the real step loop, SQL and trainer, all in this process."""

import base64
import json
import threading
import zlib
from functools import cache
from typing import Literal

import numpy as np

from tests.support.books import CHEAP_PRICE, Books, api_tier
from tests.support.model_server import PRICE
from tierline import Run, workflow
from tierline.learning.stored import LearnerStore
from tierline.learning.trainer import Trainer
from tierline.steps.execution import Execution
from tierline.steps.step import Parked
from tierline.tasks.journal import PostgresJournal
from tierline.tasks.submissions import Submission, submit
from tierline.wire.model import EngineError, Load, ModelAnswer, Timing, Usage
from tierline.workflows.execute import execute

LEARNED = {
    "engine": "learned",
    "model": "sentence-transformers/all-MiniLM-L6-v2",
    "region": "onprem",
    "price": {"usd_per_hour": 0.04},
}


@workflow
def sort(run: Run, ticket: dict):
    """With no `choices` the step is open-ended. Its check refuses the answer `refuse`."""
    choices, refused = ticket.get("choices"), ticket.get("refuse")
    return run.ask(
        "classify",
        ticket["text"],
        system=ticket.get("system", "Sort it."),
        output=Literal[tuple(choices)] if choices else str,
        check=(lambda answer: answer != refused) if refused else None,
        max_output_tokens=30,
    )


@cache
def _word_vector(word):
    return np.random.default_rng(zlib.crc32(word.encode())).normal(size=64)


def bag_of_words(texts):
    sums = np.array([sum(map(_word_vector, text.split() or [""])) for text in texts])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


class Embedding:
    def __init__(self, embed):
        self.embed = embed
        self.weights = "words"
        self.is_down = False

    def load(self):
        return Load()

    def call(self, request, *, attempt_id, timeout_s):
        if self.is_down:
            raise EngineError("down", "no model worker is alive")
        vectors = self.embed([message["content"] for message in request.messages])
        return ModelAnswer(
            embeddings=[base64.b64encode(v.astype("<f2").tobytes()).decode() for v in vectors],
            usage=Usage(input_tokens=10, output_tokens=0),
            timing=Timing(inference_ms=9),
            weights=self.weights,
        )


class Answering:
    """`respond` takes the user's text, and gives an answer, or an answer and its confidence."""

    def __init__(self, respond=None):
        self.respond = respond
        self.weights = "snapshot-1"
        self.calls = 0

    def load(self):
        return Load()

    def call(self, request, *, attempt_id, timeout_s):
        self.calls += 1
        said = self.respond(request.messages[1]["content"])
        text, confidence = said if isinstance(said, tuple) else (said, None)
        return ModelAnswer(
            text=json.dumps({"value": text}) if request.output_schema else text,
            usage=Usage(input_tokens=500, output_tokens=10),
            confidence=confidence if request.wants_confidence else None,
            weights=self.weights,
        )


class LearningRig(Books):
    def __init__(self, servers, folder, rules, strong, cheap=None, embed=bag_of_words, **config):
        self.engines = {
            "learned": Embedding(embed),
            "cheap": Answering(cheap),
            "frontier": Answering(strong),
        }
        tiers = {
            "learned": LEARNED,
            "cheap": api_tier("small", CHEAP_PRICE, region="onprem"),
            "frontier": api_tier("big", PRICE, region="us"),
        }
        super().__init__(
            servers, folder, rules, **{"workflows": [__name__], "tiers": tiers} | config
        )
        self.learners = LearnerStore(self.database, fresh_for_s=0)

    def configure(self, **changes):
        super().configure(**changes)
        self.trainer = Trainer(self.project, self.database, self.engines)

    def ask(self, ticket, **options):
        """Runs a task to its end. Returns its id and its output, which is None if it failed."""
        given = Submission(workflow="sort", input=ticket, **options)
        return submit(self.database, self.project, given).id, self.run_queued()

    def run_queued(self):
        output = None
        while lease := self.leases.claim():
            journal = PostgresJournal(self.database, lease, self.config, threading.Event())
            execution = Execution(
                lease.task,
                self.config,
                self.project.policy,
                self.engines,
                journal,
                **self.hooks(lease),
            )
            try:
                completion = execute(sort, execution)
                journal.complete(completion)
                output = completion.output
            except Parked:
                journal.park()
            except Exception as error:
                journal.fail(error)
        return output

    def label(self, task_id, label, source="census"):
        self.outcome(task_id, step="classify", label=label, source=source)

    def learn(self):
        """Until the trainer has nothing left to do."""
        waiting = """
            SELECT count(*) FROM tierline.learners l WHERE problem IS NULL
            AND seen_change < (SELECT max(change) FROM tierline.examples WHERE learner_id = l.id)
        """
        while self.value(waiting):
            self.trainer.run_pending()

    def floors(self):
        return json.loads(self.cli("policy", "status", "--json").stdout)["floors"]
