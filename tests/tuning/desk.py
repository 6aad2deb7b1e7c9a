"""A help desk on the real step loop and SQL, whose tiers give scored answers."""

import json
import random
from unittest.mock import patch

import yaml

from tests.support import books
from tests.support.books import Books
from tierline.wire.model import Load, ModelAnswer, Timing, Usage

ESCALATING = [{"route": ["cheap", "frontier"], "min_confidence": 0.99, "repairs": 0}]


def routed(*route, **more):
    return [{"route": list(route), "repairs": 0, **more}]


def question(name="intent", *, cheap="a", score=0.9, frontier="a", tokens=(1000, 100)):
    """The right answer is always `a`, and `bad` fails the step's check."""
    answers = {"cheap": cheap, "frontier": frontier}
    return {"name": name, "tokens": list(tokens), "answers": answers, "score": score}


def tickets(count, seed):
    """The cheap tier is right as often as its score says, and the frontier 95 times in 100."""
    draw = random.Random(seed)
    for _ in range(count):
        score = draw.betavariate(4, 1)
        yield question(
            cheap="a" if draw.random() < score else "b",
            score=score,
            frontier="a" if draw.random() < 0.95 else "c",
            tokens=(int(draw.lognormvariate(6, 0.6)), draw.randint(5, 40)),
        )


class _ScoredEngine:
    def __init__(self, name, _):
        self._name = name

    def load(self):
        return Load()

    def call(self, request, *, attempt_id, timeout_s):
        if request.output_schema:
            usage = Usage(input_tokens=100, output_tokens=10)
            accept = '"answer": "a"' in request.messages[-1]["content"]
            return ModelAnswer(text=json.dumps({"reason": "So.", "accept": accept}), usage=usage)
        step = json.loads(next(m for m in request.messages if m["role"] == "user")["content"])
        return ModelAnswer(
            text=step["answers"][self._name],
            confidence=step["score"] if request.wants_confidence else None,
            usage=Usage(input_tokens=step["tokens"][0], output_tokens=step["tokens"][1]),
            timing=Timing(inference_ms=100 if self._name == "cheap" else 1000),
        )


class Desk(Books):
    def run_queued(self):
        with patch.object(books, "_Engine", _ScoredEngine):
            super().run_queued()

    def serve(self, questions, *, source="census", minutes=0.01, **options):
        """A wrong answer is reopened and takes a person's time; a right one resolves its task."""
        ids = [self.submit(q, script={"returns": q["name"]}, **options) for q in questions]
        self.run_queued()
        self.keep_scripted_times()
        outputs = self.sql("SELECT id, output FROM tierline.tasks WHERE id = ANY (%s)", ids)
        for row in outputs:
            wrong = {"event": "reopened", "human_minutes": str(minutes)}
            news = {"event": "resolved"} if row["output"] == "a" else wrong
            self.outcome(row["id"], step="intent", label="a", source=source, **news)
        return ids

    def keep_scripted_times(self):
        """As if each task had taken as long as its calls say."""
        self.sql("""
            UPDATE tierline.tasks t SET submitted_at = finished_at - interval '1 ms' * (
                SELECT coalesce(sum(inference_ms), 0) FROM tierline.attempts WHERE task_id = t.id)
            WHERE finished_at IS NOT NULL""")

    def write(self, rules, name="candidate.yaml"):
        return _write(self, rules, name)

    def switch(self, rules):
        self.write(rules, "policy.yaml")
        self.configure()

    def replay(self, rules, *flags):
        return replayed(self, rules, *flags)


def replayed(any_books, rules, *flags):
    file = _write(any_books, rules, "candidate.yaml")
    done = any_books.cli("policy", "replay", file, "--json", *flags)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def _write(any_books, rules, name):
    (any_books.folder / name).write_text(yaml.safe_dump({"name": "test", "rules": rules}))
    return name
