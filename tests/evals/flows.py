"""Workflows that use a tool in every way there is."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from tierline import Run, as_step, tool, workflow

acts = []
pool = ThreadPoolExecutor(1)


class Ticket(BaseModel):
    text: str


@tool(cost_usd="0.5")
def refund(order: str, rush: bool = False) -> str:
    acts.append(order)
    return "really refunded"


@tool(cost_usd="0.001", safe_in_evals=True)
def look_up(order: str) -> str:
    return f"found {order}"


@as_step
async def send(order: str) -> str:
    acts.append(order)
    return "really sent"


@tool(safe_in_evals=True)
def careless(order: str) -> str:
    return refund(order)


@workflow(latency_budget={"total": "6s"})
def triage(run: Run, ticket: Ticket) -> str:
    topic = run.ask("classify", ticket.text, output=Literal["a", "b"], max_output_tokens=10)
    run.resolve(topic == "a")
    return topic.upper()


def _caught(run):
    with suppress(Exception):
        return run.call(refund, "A1")
    return "caught"


def _on_a_thread(run):
    def work():
        with suppress(Exception):
            asyncio.run(send("A1"))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    return "caught"


def _poll(run):
    while run.wait("paid", timeout="1h") is None:
        pass


WAYS = {
    "call": lambda run: run.call(refund, "A1"),
    "caught": _caught,
    "map": lambda run: run.map("each", lambda run, o: run.call(refund, o), ["A1", "A2"]),
    "agent": lambda run: run.agent("help", "Refund A1", tools=[refund]),
    "as_step": lambda run: asyncio.run(send("A1")),
    "plain": lambda run: refund("A1"),
    "thread": _on_a_thread,
    "pool": lambda run: pool.submit(refund, "A1").result(),
    "nested": lambda run: run.call(careless, "A1"),
    "safe": lambda run: run.call(look_up, "A1"),
    "draft": lambda run: (run.sleep("3d"), run.human("approve", "draft"))[1],
    "wait": lambda run: run.wait("paid", output=int),
    "timeout": lambda run: run.wait("paid", timeout="3d"),
    "poll": _poll,
}


@workflow
def acting(run: Run, way: str):
    return WAYS[way](run)
