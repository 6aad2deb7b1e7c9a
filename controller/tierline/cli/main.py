"""The tierline command. Commands import what they need when they run, to keep --help quick."""

import click

from tierline.base.errors import TierlineError
from tierline.base.gc_tuning import collect_seldom
from tierline.base.logs import hide_secrets_in_crashes
from tierline.cli import learned, retention, traces
from tierline.cli.evals import commands as evals
from tierline.cli.finance import (
    budget,
    close,
    export,
    hardware,
    outcomes,
    plan,
    rates,
    reconcile,
    report,
)
from tierline.cli.finance import role as finance_role
from tierline.cli.operations import (
    backups,
    bench,
    changes,
    config,
    demo,
    doctor,
    init,
    keys,
    schema,
    services,
)
from tierline.cli.options import config_option
from tierline.cli.policy import commands as policy
from tierline.cli.tasks import commands as tasks
from tierline.cli.tasks import signals, submit
from tierline.config.environment import note_own_secrets


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except TierlineError as error:
            raise click.ClickException(str(error)) from None
        except UnicodeEncodeError as error:
            raise click.ClickException(
                f"{error.object!a:.60} is not valid text; use a UTF-8 terminal and locale"
            ) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tierline")
@config_option
def cli() -> None:
    """Run agent tasks, send each step to the cheapest tier that will do, and count the cost.

    Start with `tierline demo`, or with `tierline init` and `tierline up`.
    """


for _command in (
    demo.demo,
    init.init,
    doctor.doctor,
    services.up,
    services.env,
    services.dashboard,
    services.migrate,
    backups.backup,
    backups.restore,
    services.serve,
    services.worker,
    bench.bench,
    submit.submit,
    tasks.list_tasks,
    tasks.show,
    tasks.cancel,
    tasks.retry,
    retention.erase,
    retention.retention,
    signals.signal,
    signals.questions,
    signals.answer,
    outcomes.outcomes,
    traces.traces,
    rates.rates,
    report.report,
    export.export,
    reconcile.reconcile,
    close.close,
    hardware.hardware,
    finance_role.finance_role,
    budget.budget,
    config.config,
    plan.plan,
    policy.policy,
    keys.key,
    changes.changes,
    learned.learned,
    evals.evaluate,
    schema.schema,
):
    cli.add_command(_command)


def main() -> None:
    collect_seldom()
    note_own_secrets()
    hide_secrets_in_crashes()
    cli(prog_name="tierline")
