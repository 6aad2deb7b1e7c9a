"""The tierline command. Commands import what they need when they run, to keep --help quick."""

import click

from tierline.cli import (
    backups,
    bench,
    budget,
    changes,
    close,
    config,
    demo,
    doctor,
    evals,
    export,
    finance_role,
    hardware,
    init,
    keys,
    learned,
    outcomes,
    plan,
    policy,
    rates,
    reconcile,
    report,
    retention,
    schema,
    services,
    signals,
    submit,
    tasks,
    traces,
)
from tierline.cli.options import config_option
from tierline.errors import TierlineError
from tierline.garbage import collect_seldom
from tierline.logs import hide_secrets_in_crashes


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
    hide_secrets_in_crashes()
    cli(prog_name="tierline")
