"""Submits the demo's tickets a few at a time, and shows each as it ends."""

import time
from collections.abc import Iterator
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.base.json_output import FINAL_STATES
from tierline.base.terminal import harmless, progress_bars
from tierline.client import Client, TaskHandle
from tierline.local.stack import Stack
from tierline.project.policies import activate_policy
from tierline.reports.figures import usd
from tierline.tables.batch import BatchFile
from tierline_policies.routing.policy import Policy

LEGEND = "A step runs on L, the local tier, or F, the frontier. L>F is an escalation."
_POLL_EVERY_S = 0.1
_TEXT_COLUMNS = 22

Task = dict[str, Any]


def read_tickets(stack: Stack, client: Client) -> list[Any]:
    path = stack.project.folder / "tickets.csv"
    rows = BatchFile(path, client.input_schema("support")).read()
    for row in rows:
        if row.problem:
            raise InvalidRequest(f"{path}:{row.line}: {row.problem}")
    return [row.input for row in rows]


def run_tickets(
    stack: Stack, client: Client, policy: Policy, tickets: list[Any], tenant: str
) -> list[Task]:
    activate_policy(stack.database, policy)
    tasks = []
    with progress_bars() as progress:
        progress.console.out(f"\nPolicy {policy.name}", style="bold", highlight=False)
        bar = progress.add_task(policy.name, total=len(tickets))
        for task in as_they_end(stack, client, "support", tickets, tenant):
            tasks.append(task)
            progress.advance(bar)
            progress.console.out(_ticket_line(task), highlight=False)
    return tasks


def as_they_end(
    stack: Stack, client: Client, workflow: str, tickets: list[Any], tenant: str
) -> Iterator[Task]:
    # Submitted all at once, a task's time would be mostly its place in the queue.
    at_once = stack.project.config.runner.threads
    waiting = list(tickets)
    running: list[TaskHandle] = []
    while waiting or running:
        while waiting and len(running) < at_once:
            running.append(client.submit(workflow, waiting.pop(0), tenant=tenant))
        time.sleep(_POLL_EVERY_S)
        stack.tend()
        for handle in [h for h in running if h.get(steps=False)["state"] in FINAL_STATES]:
            running.remove(handle)
            yield handle.get()


def print_failures(tasks: list[Task]) -> None:
    if errors := [task["error"] for task in tasks if task["state"] == "failed"]:
        click.echo(f"Failed tasks: {len(errors)}. The first: {harmless(errors[0])}")


def _ticket_line(task: Task) -> str:
    text = harmless(" ".join(str(task["input"].get("text", "")).split()))
    if len(text) > _TEXT_COLUMNS:
        text = f"{text[: _TEXT_COLUMNS - 3]}..."
    steps = " ".join(
        f"{step['name']}:{_tiers_tried(step)}" for step in task["steps"] if step["kind"] == "model"
    )
    return f"{text:<{_TEXT_COLUMNS}} {task['outcome']:<10} {usd(task['cost_usd']):<9} {steps}"


def _tiers_tried(step: dict[str, Any]) -> str:
    tiers = dict.fromkeys(attempt["tier"] for attempt in step["attempts"])
    return ">".join(tier[0].upper() for tier in tiers) or "-"
