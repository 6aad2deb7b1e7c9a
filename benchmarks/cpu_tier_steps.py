"""The steps that the CPU tier's benchmarks run, made from Banking77's tickets."""

import argparse
import csv
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tierline.steps.engine import ModelRequest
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
    schema: dict | None
    max_output_tokens: int
    tickets: list[dict]
    """Rows with `text` and `gold`."""

    def request(self, text):
        messages = [{"role": "system", "content": self.system}, {"role": "user", "content": text}]
        return ModelRequest(
            messages=messages, max_output_tokens=self.max_output_tokens, output_schema=self.schema
        )


class Contact(BaseModel):
    name: str
    email: str
    message: str


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; give 1 or more")
    return number


def add_shared_arguments(parser):
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--split", choices=("test", "dev"), default="test")


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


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


def extractor(tickets):
    """Copies parts of its input. The senders are made up."""
    senders = ("Maria Lopes", "Tom Okafor", "Ingrid Dahl", "Wei Zhang")
    mails = []
    for index, row in enumerate(row for row in tickets if len(row["text"]) > 100):
        name = senders[index % len(senders)]
        address = f"{name.lower().replace(' ', '.')}@example.com"
        mails.append({"text": f"From: {name} <{address}>\n\n{row['text'].strip()}"})
    system = "Extract the sender's name and email, and copy the whole message word for word."
    return Step(system, Contact.model_json_schema(), 120, mails)


def writer(tickets):
    return Step("You work for a bank. Answer the customer politely.", None, 40, tickets)
