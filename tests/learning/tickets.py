"""Made-up tickets: a few words of their topic, among words that all topics share."""

import random

TOPICS = ["billing", "delivery", "login"]
ROUTE = {"route": ["learned", "frontier"], "repairs": 0}


def topic_of(text):
    return next(word for word in text.split() if "-" in word).partition("-")[0]


class Tickets:
    def __init__(self, seed=0):
        self._chance = random.Random(seed)

    def text(self, topic):
        own = [f"{topic}-{number}" for number in self._chance.sample(range(5), 3)]
        return " ".join([*own, topic, f"filler{self._chance.randrange(200)}"])

    def make(self, topic=None, choices=TOPICS, **more):
        topic = topic or self._chance.choice(choices)
        return {"text": self.text(topic), "choices": choices, **more}


def teach(rig, tickets, count, *, label=None, source="census", ticket=None, **options):
    """Runs `count` tasks, then the trainer. Returns how many went to the frontier."""
    before = rig.engines["frontier"].calls
    for _ in range(count):
        made = tickets.make(**ticket or {})
        task_id, _ = rig.ask(made, **options)
        if label:
            rig.label(task_id, label(made["text"]), source)
    rig.learn()
    return rig.engines["frontier"].calls - before
