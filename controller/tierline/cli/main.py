"""The tierline command, and the table of its subcommands."""

import os
from collections import UserDict
from functools import cache
from pkgutil import resolve_name
from typing import Any

import click

from tierline.base.errors import TierlineError
from tierline.base.gc_tuning import collect_seldom
from tierline.base.logs import hide_secrets_in_crashes
from tierline.config import environment

# Where each is under `tierline.cli`, and its line in --help. Only the one that runs is imported.
COMMANDS = {
    "demo": ("operations.demo:demo", "Compare two policies on sample support tickets."),
    "init": ("operations.init:init", "Write a project that runs as it is, with no key."),
    "up": ("operations.services:up", "Run everything on this machine, until Ctrl-C."),
    "dashboard": ("operations.keys:dashboard", "Print a link that signs you in, once."),
    "doctor": ("operations.doctor:doctor", "Say what is wrong with the project or its services."),
    "submit": ("tasks.submit:submit", "Submit one task, or one for each row of a file."),
    "list": ("tasks.commands:list_tasks", "List tasks, newest first."),
    "show": ("tasks.commands:show", "Show each step's tier, reason, tokens, time and cost."),
    "cancel": ("tasks.commands:cancel", "Cancel tasks."),
    "retry": ("tasks.commands:retry", "Run failed or cancelled tasks on from where they stopped."),
    "signal": ("tasks.commands:signal", "Send a value to a task's `run.wait`."),
    "questions": ("tasks.commands:questions", "List what `run.human` is waiting to be told."),
    "answer": ("tasks.commands:answer", "Answer a question, or approve its draft."),
    "outcomes": ("finance.outcomes:outcomes", "Say whether tasks helped."),
    "traces": ("traces:traces", "Import the traces of agents that run elsewhere."),
    "report": ("finance.report:report", "Cost per resolved task, and where money and time went."),
    "export": ("finance.export:export", "Write reports or the ledger as CSV, xlsx or FOCUS."),
    "budget": ("finance.budget:budget", "See and change the caps in force."),
    "rates": ("finance.rates:rates", "Exchange rates, for reports in a local currency."),
    "reconcile": ("finance.reconcile:reconcile", "Compare the ledger with a provider's bill."),
    "close": ("finance.close:close", "Freeze a month's chargeback."),
    "hardware": ("finance.hardware:hardware", "Record and post the time of your own machines."),
    "finance-role": ("finance.role:finance_role", "Make a Postgres login that reads `finance`."),
    "plan": ("finance.plan:plan", "CPU, GPU or API for each step, with cost and payback."),
    "policy": ("policy.commands:policy", "Check, apply, explain, replay and tune policies."),
    "learned": ("learned:learned", "What learned tiers and gates have learned."),
    "eval": ("evals:evaluate", "Run labelled sets through tiers or policies."),
    "serve": ("operations.serve:serve", "Run the HTTP API and the dashboard alone."),
    "worker": ("operations.services:worker", "Run one runner, or one model worker."),
    "env": ("operations.services:env", "Print the services' URLs and the key."),
    "migrate": ("operations.database:migrate", "Bring the database's schema up to this release."),
    "config": ("operations.config:config", "Put a project's config into force on purpose."),
    "schema": ("operations.schema:schema", "Print the JSON Schema of tierline.yaml or a policy."),
    "bench": ("operations.bench:bench", "Time the local models, and say what threads to set."),
    "key": ("operations.keys:key", "Make, list and revoke keys."),
    "changes": ("operations.keys:changes", "Who changed policies, budgets and keys."),
    "backup": ("operations.database:backup", "Copy the private database to a file."),
    "restore": ("operations.database:restore", "Load a backup into the private database."),
    "erase": ("retention:erase", "Erase inputs, prompts, answers and outputs for good."),
    "retention": ("retention:retention", "Expire content and spans, as the config says."),
}
# Every other command takes --config.
_WITHOUT_A_PROJECT = ("demo", "init", "schema")


def _remember_config(context: click.Context, parameter: click.Parameter, path: str | None) -> None:
    # Through the environment, so that the client and child processes find it too.
    if path is not None:
        os.environ[environment.CONFIG] = path


_config_option = click.option(
    "--config",
    metavar="FILE",
    expose_value=False,
    callback=_remember_config,
    help="The config file.  [default: $TIERLINE_CONFIG, else tierline.yaml]",
)


@cache
def _with_config(command: click.Command) -> click.Command:
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        _with_config(subcommand)
    return _config_option(command)


class _LazyCommands(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        command = resolve_name(f"tierline.cli.{self.data[name][0]}")
        return command if name in _WITHOUT_A_PROJECT else _with_config(command)


class _Tierline(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except TierlineError as error:
            raise click.ClickException(str(error)) from None
        except UnicodeEncodeError as error:
            raise click.ClickException(
                f"{error.object!a:.60} is not valid text; use a UTF-8 terminal and locale"
            ) from None


@click.group(
    cls=_Tierline,
    commands=_LazyCommands(COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tierline")
@_config_option
def cli() -> None:
    """Run agent tasks, send each step to the cheapest tier that will do, and count the cost.

    Start with `tierline demo`, or with `tierline init` and `tierline up`.
    """


def main() -> None:
    collect_seldom()
    environment.note_own_secrets()
    hide_secrets_in_crashes()
    cli(prog_name="tierline")
