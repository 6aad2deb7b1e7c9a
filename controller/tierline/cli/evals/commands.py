"""`tierline eval`."""

from pathlib import Path
from typing import Any

import click

from tierline.base.errors import TierlineError
from tierline.cli.evals import run as evals_run
from tierline.cli.evals import view as evals_view
from tierline.cli.options import json_option
from tierline.cli.table_options import reading_options

GATE_FAILED = 1
COULD_NOT_RUN = 2
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("eval")
@click.argument("names", metavar="[SET]...", nargs=-1)
@click.option("--tier", "tiers", multiple=True, metavar="NAME", help="Run on this tier alone.")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="FILE|VERSION",
    help="Run on this policy, or on `in-force`. Both can be repeated.",
)
@click.option("--min-accuracy", metavar="SHARE", help="Fail below this, such as 90%.")
@click.option("--max-drop", metavar="SHARE", help="Fail if accuracy fell by more, such as 2%.")
@click.option("--max-cost-rise", metavar="SHARE", help="Fail if cost rose by more.")
@click.option("--max-latency-rise", metavar="SHARE", help="Fail if mean latency rose by more.")
@click.option("--budget-usd", metavar="USD", help="A cap on each run.")
@click.option("--timeout", metavar="TIME", help="For each run.  [default: 1h]")
@click.option("--concurrency", type=int, metavar="N", help="Cases at once.  [default: 4]")
@click.option("--accept", is_flag=True, help="Make this the baseline even if the gate fails.")
@click.option("--baseline", type=_FILE, help="Compare with this file, not with the last run.")
@click.option("--save", type=_FILE, help="Write a file for --baseline, if the gate passes.")
@click.option("--up", is_flag=True, help="Start the services for this run, as for CI.")
@click.option("--dry-run", is_flag=True, help="Print the cases as they are read, and run nothing.")
@click.option("--history", is_flag=True, help="List past runs.")
@click.option("--show", type=click.IntRange(1, 2**31 - 1), metavar="RUN", help="Print a past run.")
@reading_options
@json_option
def evaluate(names: tuple[str, ...], **flags: Any) -> None:
    """Run labelled sets through tiers or policies, and compare with the last run.

    Sets are under `evals` in the config; with no name, all are run. The exit status is 1 if a gate
    failed, and 2 if the eval could not run.
    """
    try:
        if flags["history"] or flags["show"]:
            evals_view.print_past(list(names), flags["show"], flags["as_json"])
            return
        reports = evals_run.run(names, flags)
    except TierlineError as error:
        failure = click.ClickException(str(error))
        failure.exit_code = COULD_NOT_RUN  # type: ignore[misc]
        raise failure from None
    if any(report["state"] == "aborted" for report in reports):
        raise SystemExit(COULD_NOT_RUN)
    if any(report["state"] == "failed" and not report["accepted"] for report in reports):
        raise SystemExit(GATE_FAILED)
