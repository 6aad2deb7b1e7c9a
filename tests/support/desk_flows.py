"""A help desk's workflows, with steps for people. A copy lies in the test's project folder."""

from typing import Literal

from pydantic import BaseModel, field_validator

from tierline import Run, tool, workflow


class Refund(BaseModel):
    amount: float
    reason: Literal["damaged", "late", "other"]
    note: str | None = None
    items: list[str] = []

    @field_validator("amount")
    @classmethod
    def _is_small(cls, amount):
        if amount > 500:
            raise ValueError("a refund over 500 needs a manager")
        return amount


@tool(cost_usd="0.001")
def find_order(text: str) -> dict:
    if "broken" in text:
        raise KeyError(text)
    return {"status": "shipped"}


@workflow
def triage(run: Run, ticket: dict):
    topics = Literal["billing", "shipping", "other"]
    return run.ask("classify", ticket["text"], system="Name the ticket's topic.", output=topics)


@workflow
def support(run: Run, ticket: dict):
    run.call(find_order, ticket["text"])
    reply = run.ask("reply", ticket["text"], check=lambda text: "rude" not in text)
    if ticket.get("review"):
        reply = run.human("approve", reply, question=ticket["review"])
    run.resolve()
    return reply


@workflow
def refund(run: Run, ticket: dict):
    decided = run.human("amount", Refund(amount=40, reason="late", items=["lamp"]))
    return [decided.model_dump(), run.human("notify", question="Tell them?", output=bool)]


@workflow
def bulk(run: Run, ticket: dict):
    run.map("orders", lambda run, n: run.call(find_order, str(n)), range(ticket["orders"]))
