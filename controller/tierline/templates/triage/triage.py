"""Sorts a ticket, looks up its order and drafts a reply."""

from typing import Literal

from pydantic import BaseModel

from tierline import AnswerRejected, Run, tool, workflow

Topic = Literal["delivery", "refund", "password"]


class Ticket(BaseModel):
    text: str
    order_id: str | None = None


class Triage(BaseModel):
    topic: Topic
    reply: str | None


@tool(cost_usd="0.0001")
def order_status(order_id: str) -> str:
    """Say where an order is."""
    return {"A17": "shipped", "B42": "delivered"}.get(order_id, "not found")


@workflow(version=1, budget_usd="0.05", latency_budget={"total": "60s"})
def triage(run: Run, ticket: Ticket) -> Triage:
    topic = run.ask(
        "classify",
        ticket.text,
        system="Say what the customer's message is about: delivery, refund or password.",
        output=Topic,
        max_output_tokens=20,
    )
    facts = ""
    if ticket.order_id:
        facts = f"\nOrder {ticket.order_id} is {run.call(order_status, ticket.order_id)}."

    def is_fit_to_send(draft: str) -> bool:
        """A check catches only what it tests: add what would be wrong in your replies."""
        offers_money = "refund" in draft.lower() and topic != "refund"
        return len(draft.split()) >= 4 and not offers_money

    try:
        reply = run.ask(
            "reply",
            f"The customer wrote: {ticket.text}{facts}\nWrite a reply of one sentence.",
            system="You answer customers for a shop, briefly and politely.",
            check=is_fit_to_send,
            max_output_tokens=120,
        )
    except AnswerRejected:
        reply = None
    # Better still: leave this out, and send the real outcome to POST /v1/outcomes.
    run.resolve(reply is not None)
    return Triage(topic=topic, reply=reply)
