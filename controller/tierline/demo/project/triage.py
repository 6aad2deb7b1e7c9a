"""Sorts tickets into queues. Its one step has fixed choices, so a learned tier can serve it."""

from typing import Literal

from pydantic import BaseModel

from tierline import Run, workflow


class Message(BaseModel):
    text: str


class Sorted(BaseModel):
    topic: Literal["delivery", "refund", "invoice", "login"]


# The examples are in the system prompt, because the learned tier reads every other message.
SYSTEM = """Give the topic of a message to a shop: delivery, refund, invoice or login.
"I forgot my password." is {"topic": "login"}
"I want my money back." is {"topic": "refund"}
"Send me a receipt." is {"topic": "invoice"}
"Where is my parcel?" is {"topic": "delivery"}"""


@workflow(version=1, budget_usd="0.10")
def triage(run: Run, message: Message) -> Sorted:
    return run.ask("sort", message.text, system=SYSTEM, output=Sorted, max_output_tokens=16)
