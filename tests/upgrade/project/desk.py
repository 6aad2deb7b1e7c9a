"""The workflows that the kept dumps ran. Their tasks replay on this file, so only add to it."""

from typing import Literal

from tierline import Run, tool, workflow


@tool(cost_usd="0.001")
def find_order(order_id: str) -> str:
    """Look an order up."""
    return "shipped"


@workflow
def sort(run: Run, ticket: dict) -> str:
    topics = Literal["billing", "delivery"]
    return run.ask("classify", ticket["text"], output=topics, max_output_tokens=20)


@workflow(budget_usd="0.5")
def reply(run: Run, ticket: dict) -> str:
    facts = run.agent("look", ticket["text"], tools=[find_order], max_output_tokens=40)
    text = run.ask("draft", facts, check=lambda text: "rude" not in text, max_output_tokens=40)
    if ticket.get("is_reviewed"):
        text = run.human("approve", text, question="Send it?")
    run.resolve(value_usd=2)
    return text


@workflow(latency_budget={"total": "1ms"})
def hurry(run: Run, ticket: dict) -> str:
    text = run.ask("greet", ticket["text"], max_output_tokens=20)
    if ticket.get("fails"):
        raise ValueError("no such customer")
    return text
