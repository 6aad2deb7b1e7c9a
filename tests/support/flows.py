"""Workflows that the stack's tests run. A copy lies in each test's project folder."""

import os
import signal
import time
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tierline import BudgetExceeded, Run, ToolError, tool, tool_context, workflow

HERE = Path(__file__).parent


class Ticket(BaseModel):
    text: str
    resolved: bool | None = True


class Order(BaseModel):
    id: str
    status: str


@tool(cost_usd="0.001")
def find_order(order_id: str) -> Order:
    """Look an order up by its id."""
    if order_id == "missing":
        raise KeyError(order_id)
    return Order(id=order_id, status="shipped")


@tool(cost_usd="0.002")
def latch(name: str) -> str:
    """Notes each run of itself, then blocks until the test opens it."""
    with (HERE / f"{name}.runs").open("a") as runs:
        runs.write(tool_context().idempotency_key + "\n")
    while not (HERE / f"{name}.open").exists():
        time.sleep(0.02)
    return "through"


@tool
def kill_process() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@workflow(latency_budget={"total": "60s", "network": "30s", "hops": 2})
def answer(run: Run, ticket: Ticket) -> str:
    reply = run.ask(
        "reply", ticket.text, check=lambda text: "rude" not in text, max_output_tokens=50
    )
    if ticket.resolved is not None:
        run.resolve(ticket.resolved)
    return reply


# Not in `answer`: on a busy machine so small a budget would change the route of every test.
@workflow(latency_budget={"total": "60s", "network": "200ms", "hops": 2})
def hurry(run: Run, ticket: Ticket) -> str:
    return run.ask("reply", ticket.text, max_output_tokens=50)


@workflow
def classify(run: Run, ticket: Ticket) -> str:
    return run.ask(
        "classify",
        ticket.text,
        system="Is the message about billing, delivery or login?",
        output=Literal["billing", "delivery", "login"],
        check=lambda topic: "reject me" not in ticket.text or topic == "login",
        max_output_tokens=20,
    )


@workflow
def ramble(run: Run, ticket: Ticket) -> list[int]:
    numbers = Annotated[list[Literal[1, 2, 3]], Field(min_length=60, max_length=60)]
    return run.ask("count", ticket.text, output=numbers, max_output_tokens=400)


@workflow
def assist(run: Run, ticket: Ticket) -> str:
    return run.agent("assist", ticket.text, tools=[find_order], max_turns=3, max_output_tokens=50)


@workflow
def latched(run: Run, ticket: Ticket) -> list[str]:
    first = run.ask("first", f"first {ticket.text}", max_output_tokens=50)
    try:
        run.call(find_order, "missing")
    except ToolError as error:
        caught = str(error)
    run.call(latch, ticket.text)
    second = run.ask("second", f"second {ticket.text} {first}", max_output_tokens=50)
    run.resolve()
    return [first, caught, second]


@workflow(budget_usd="0.003")
def spend(run: Run, job: dict) -> int:
    for done in range(job["calls"]):
        try:
            run.call(find_order, str(done))
        except BudgetExceeded:
            if job.get("catch"):
                return done
            raise
    return job["calls"]


@workflow(data_class="pii")
def private(run: Run, ticket: Ticket) -> str:
    return run.ask("reply", ticket.text, max_output_tokens=50)


@workflow
def echo(run: Run, job: dict) -> object:
    if job.get("raise"):
        raise ValueError(job["raise"])
    return object() if job.get("unwritable") else job


@tool
def needs_file(name: str) -> str:
    return (HERE / name).read_text()


@workflow
def tidy(run: Run, ticket: Ticket) -> str:
    try:
        return run.call(needs_file, ticket.text)
    finally:
        run.call(find_order, "clean-up")


@workflow
def poison(run: Run, job: dict) -> None:
    run.call(kill_process)


@workflow(resolved_after="100ms")
def unheard(run: Run, job: dict) -> None:
    pass
