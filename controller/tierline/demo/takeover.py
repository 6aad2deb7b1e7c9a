"""The last act: tickets stream in, their labels follow, and the learned tier earns the traffic."""

import time
from collections.abc import Sequence

import click

from tierline.client import Client
from tierline.demo.stream import made_up_tickets
from tierline.demo.tickets import Task, as_they_end, print_failures
from tierline.learning.status import floor_statuses
from tierline.learning.status_text import describe_floors
from tierline.local.stack import Stack
from tierline.project.policies import activate_policy
from tierline.reports.figures import usd
from tierline_policies.routing.policy import Policy

_BATCH = 15
_BATCHES_ONCE_CERTIFIED = 2
_LEARNING_PATIENCE_S = 20
# A runner looks for a new certificate this often.
_NOTICE_S = 1
# Costs are aligned left, so that their decimal points line up.
_ROW = "{:>9}  {:>17}  {:>8}  {}"
_OPENING = """
A learned tier takes over as outcomes come in
Tickets are sorted into four topics. After each batch, their true topics are posted.
The frontier answers until those labels certify the floor in learned.yaml.
"""
_FIGURES = """
    SELECT count(*) FILTER (WHERE is_served) AS served, sum(cost_usd) AS cost_usd,
           count(*) FILTER (WHERE outcome = 'resolved') AS resolved
    FROM finance.tasks LEFT JOIN tierline.examples USING (task_id)
    WHERE task_id = ANY (CAST(:ids AS uuid[]))
"""
_HAS_UNREAD_NEWS = """
    SELECT EXISTS (SELECT FROM tierline.learners l JOIN tierline.examples ON learner_id = l.id
                   WHERE :tenant = ANY (tenants) AND change > seen_change AND problem IS NULL)
"""


def run_takeover(stack: Stack, client: Client, policy: Policy, most: int, tenant: str) -> None:
    activate_policy(stack.database, policy)
    click.echo(_OPENING)
    click.echo(_ROW.format("tickets", "served by learned", "accuracy", "cost per resolved"))
    tickets = list(made_up_tickets(most).items())
    done, certified_after = 0, None
    while batch := tickets[done : done + _BATCH]:
        tasks = _sort_and_label(stack, client, dict(batch), tenant)
        click.echo(_row(stack, tasks, done))
        done += len(batch)
        print_failures(tasks)
        # As with a spent cap or a refused key. A few bad answers are no reason to stop.
        if all(task["state"] == "failed" for task in tasks):
            break
        if certified_after:
            if done >= certified_after + _BATCHES_ONCE_CERTIFIED * _BATCH:
                break
        elif floor := _certified_floor(stack, tenant):
            certified_after = done
            click.echo(f"  -- certified after {done} labels: {floor} --")
            time.sleep(_NOTICE_S)
    if not certified_after:
        click.echo(f"This run earned no certificate in {done} tickets.")
    click.echo(f"\n$ tierline policy status --tenant {tenant}")
    click.echo(describe_floors(policy, policy.version, floor_statuses(stack.database, tenant)))
    click.echo()


def _sort_and_label(
    stack: Stack, client: Client, topics: dict[str, str], tenant: str
) -> list[Task]:
    """The true topics are not in the tasks' input, so no tier can see one before it answers."""
    tasks = list(as_they_end(stack, client, "triage", [{"text": text} for text in topics], tenant))
    for task in tasks:
        label = {"topic": topics[task["input"]["text"]]}
        event = "resolved" if task["output"] == label else "unresolved"
        client.record_outcome(task["id"], event=event, step="sort", label=label, source="census")
    return tasks


def _row(stack: Stack, tasks: Sequence[Task], before: int) -> str:
    [figures] = stack.database.rows(_FIGURES, ids=[task["id"] for task in tasks])
    resolved = figures["resolved"]
    return _ROW.format(
        f"{before + 1}-{before + len(tasks)}",
        f"{figures['served'] / len(tasks):.0%}",
        f"{resolved / len(tasks):.0%}",
        usd(str(figures["cost_usd"] / resolved)) if resolved else "-",
    )


def _certified_floor(stack: Stack, tenant: str) -> str | None:
    # Else a quick frontier would use up the tickets before the background has read their labels.
    give_up_s = time.monotonic() + _LEARNING_PATIENCE_S
    while stack.database.value(_HAS_UNREAD_NEWS, tenant=tenant) and time.monotonic() < give_up_s:
        time.sleep(0.1)
        stack.tend()
    mine = (entry for entry in floor_statuses(stack.database) if tenant in entry.tenants)
    return next((str(entry.floor) for entry in mine if entry.certificate), None)
