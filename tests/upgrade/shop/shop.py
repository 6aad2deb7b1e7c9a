from typing import Literal

from pydantic import BaseModel

from tierline import Run, tool, workflow

Topic = Literal["billing", "delivery"]


class Order(BaseModel):
    number: int
    is_urgent: bool = False


@tool(cost_usd="0.001")
def find_order(number: int) -> str:
    """Look an order up."""
    return "shipped"


@workflow
def sort(run: Run, text: str) -> list[str]:
    return [
        run.ask("topic", text, system="Sort it.", output=Topic, max_output_tokens=20),
        run.ask("desk", text, system="Pick a desk.", output=Topic, max_output_tokens=20),
    ]


@workflow(budget_usd="0.5")
def reply(run: Run, text: str) -> str:
    order = run.ask("extract", text, output=Order, max_output_tokens=40)
    facts = run.agent("look", f"Order {order.number}", tools=[find_order], max_output_tokens=40)
    state = run.call(find_order, number=order.number)
    parts = run.map("parts", lambda run, part: run.ask("word", part), [facts, state])
    return run.ask("polish", run.human("approve", " ".join(parts), question="Send it?"))
