"""Runs the demo's tickets under each policy, on the same services that `tierline up` starts."""

import os
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from pathlib import Path

import click

from tierline.base.worker_commands import python_module
from tierline.client import Client
from tierline.config import environment
from tierline.demo import messages, setup
from tierline.demo.takeover import run_takeover
from tierline.demo.tickets import LEGEND, Task, print_failures, read_tickets, run_tickets
from tierline.local.fetching import fetch_models
from tierline.local.stack import Stack, answers_ok, running_stack
from tierline.project.project import Project
from tierline.server.serving import listen

_POLICY_FILES = ("all-frontier.yaml", "tiered.yaml")
# These would point a command at another installation.
_SETTINGS = (environment.CONFIG, environment.DATABASE_URL, environment.URL, "TIERLINE_KEY")


def run_demo(
    folder: Path, paid: setup.PaidApi | None, ticket_limit: int | None, stream_limit: int
) -> None:
    to_unset = [name for name in _SETTINGS if os.environ.get(name)]
    # A tenant for this run alone keeps earlier runs out of its figures.
    tenant = f"demo-{datetime.now():%Y%m%d-%H%M%S}"
    with (
        _services(folder, paid, messages.plan(paid, stream_limit)) as stack,
        Client(stack.url, stack.settings[environment.ADMIN_KEY]) as client,
    ):
        project = stack.project
        policies = [project.load_policy(project.folder / name) for name in _POLICY_FILES]
        learned = project.load_policy(project.folder / "learned.yaml") if stream_limit else None
        tickets = read_tickets(stack, client)[:ticket_limit]
        click.echo(f"Watch it in the dashboard: {stack.sign_in_link()}\n")
        click.echo(LEGEND, err=True)
        tasks: list[Task] = []
        # One policy after the other, so that neither waits behind the other's tasks.
        for policy in policies:
            tasks += run_tickets(stack, client, policy, tickets, tenant)
        messages.print_comparison(stack.database, tenant, [policy.version for policy in policies])
        print_failures(tasks)
        if learned:
            run_takeover(stack, client, learned, stream_limit, tenant)
    click.echo(f"{messages.caveats(paid)}\n")
    task_id = _most_telling(tasks)["id"]
    click.echo(messages.next_steps(project.folder, task_id, to_unset, tenant if learned else None))


def serve_demo(folder: Path, paid: setup.PaidApi | None) -> None:
    with _services(folder, paid) as stack:
        click.echo(f"Dashboard: {stack.sign_in_link()}")
        click.echo(f"Up at {stack.url}. Ctrl-C stops everything.")
        click.echo(f"In another terminal, run commands from {stack.project.folder}")
        stack.tend_forever()


def _services(
    folder: Path, paid: setup.PaidApi | None, plan: str = ""
) -> AbstractContextManager[Stack]:
    # The demo's tasks and policies must never reach a real installation.
    for name in (environment.DATABASE_URL, environment.BROKER_URL, "TIERLINE_STANDIN_KEY"):
        os.environ.pop(name, None)
    # Both models may use every core; spinning threads would starve each other.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    with listen("127.0.0.1", 0) as trial:
        stand_in_port = trial.getsockname()[1]
    project = Project(setup.write_project(folder, paid, stand_in_port))
    click.echo(messages.introduction(paid) + plan)
    if not paid:
        fetch_models(project.path, setup.STAND_IN_MODEL)
    click.echo("Starting Postgres, Redis and the workers")
    before_runner = None if paid else partial(_start_stand_in, port=stand_in_port)
    return running_stack(project, 0, click.echo, before_runner)


def _start_stand_in(stack: Stack, port: int) -> None:
    flags = [
        f"--model={setup.STAND_IN_MODEL}",
        f"--port={port}",
        f"--threads={setup.threads_for_each_model()}",
    ]
    stack.start("stand-in", [*python_module("tierline_workers.standin"), *flags])
    url = f"http://127.0.0.1:{port}/v1/models"
    stack.wait_until(lambda: answers_ok(url), "the stand-in frontier server")


def _most_telling(tasks: list[Task]) -> Task:
    """The last resolved task with an escalation, where there is one."""
    return max(
        reversed(tasks),
        key=lambda task: (
            task["outcome"] == "resolved",
            any(s["escalated"] for s in task["steps"]),
        ),
    )
