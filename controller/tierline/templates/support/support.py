"""Asks a customer what went wrong, waits days for the reply, and has a person approve a refund.

The default model is tiny, and its replies often miss the point. Add a larger tier for real ones.
"""

from typing import Literal

from pydantic import BaseModel

from tierline import Run, tool, tool_context, workflow

SYSTEM = "You answer customers for a shop, briefly and politely."


class Ticket(BaseModel):
    email: str
    text: str


@tool(cost_usd="0.0001", retries=2)
def send_email(to: str, text: str) -> None:
    """A stub. Give your mail service the key, so that a crash cannot send an email twice."""
    print(f"Email {tool_context().idempotency_key} to {to}: {text}")


@workflow(version=1, budget_usd="0.50")
def support(run: Run, ticket: Ticket) -> str | None:
    conversation = [{"role": "user", "content": ticket.text}]
    question = run.ask(
        "ask_for_details",
        conversation,
        system=f"{SYSTEM} Ask, in one sentence, what went wrong and what they would like.",
        max_output_tokens=150,
    )
    run.call(send_email, ticket.email, question)

    # The task holds no thread while it waits, and outlives restarts.
    reply = run.wait("customer_reply", output=str, timeout="7d")
    if reply is None:
        run.resolve(False)
        return None
    conversation += [{"role": "assistant", "content": question}, {"role": "user", "content": reply}]

    wish = run.ask(
        "classify",
        reply,
        system="Say what the customer wants: refund, replacement or advice.",
        output=Literal["refund", "replacement", "advice"],
        max_output_tokens=20,
    )
    answer = run.ask(
        "answer",
        conversation,
        system=f"{SYSTEM} Offer the {wish} that they want, in two sentences.",
        max_output_tokens=150,
    )
    if wish == "refund":
        # The person's minutes are charged to the task, and an edit counts as rework.
        answer = run.human("approve_refund", answer, question=f"Refund? {reply}", minutes=2)
    run.call(send_email, ticket.email, answer)
    run.resolve()
    return answer
