"""The steps that the CPU tier's benchmark runs, made from Banking77's tickets."""

import json
import random
from dataclasses import dataclass
from typing import Literal

from benchmarks.banking77 import read_rows
from tierline.wire.model import ModelRequest
from tierline.workflows.output import output_type

# Each opens differently, so that the steps share nothing but the chat template's first tokens.
_OPENINGS = (
    "Give the intent of a bank customer's message.",
    "You sort the support tickets of a bank by topic.",
    "Read what the customer wrote, and name the queue that it belongs in.",
    "Which help article answers this question about banking?",
)
_INTENTS_A_STEP = 17


@dataclass(frozen=True)
class Step:
    system: str
    schema: dict
    max_output_tokens: int
    tickets: list[dict]
    """Rows with `text` and `gold`."""

    def request(self, text):
        messages = [{"role": "system", "content": self.system}, {"role": "user", "content": text}]
        return ModelRequest(
            messages=messages, max_output_tokens=self.max_output_tokens, output_schema=self.schema
        )


def read_tickets(folder, split):
    """Shuffled, and without those that the prompts may use as examples."""
    examples = {row["text"].strip() for row in read_rows(folder / "fewshot_231.csv")}
    rows = [r for r in read_rows(folder / f"{split}.csv") if r["text"].strip() not in examples]
    random.Random(0).shuffle(rows)
    return rows


def classifiers(folder, tickets):
    """Four steps, each with its own 17 intents and an example of each: about 580 tokens."""
    intents = json.loads((folder / "categories.json").read_text())
    examples = {}
    for row in read_rows(folder / "fewshot_231.csv"):
        examples.setdefault(row["label_name"].lower(), []).append(row["text"].strip())
    steps = []
    for index, opening in enumerate(_OPENINGS):
        labels = intents[index :: len(_OPENINGS)][:_INTENTS_A_STEP]
        lines = [
            f"Message: {examples[label.lower()][0]}\nReply: {json.dumps({'value': label})}"
            for label in labels
        ]
        steps.append(
            Step(
                system="\n".join([f"{opening} Examples:", *lines]),
                schema=output_type(Literal[tuple(labels)]).schema,
                max_output_tokens=40,
                tickets=[row for row in tickets if row["gold"] in labels],
            )
        )
    return steps
