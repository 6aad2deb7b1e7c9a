"""`tierline plan`."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from tierline.base.errors import ConfigError, Unavailable
from tierline.base.terminal import harmless
from tierline.cli.display import print_json, print_section, say
from tierline.cli.options import json_option
from tierline.cli.reading import read_only_database
from tierline.config import environment
from tierline.planning.bench_file import read_bench
from tierline.planning.build import build_plan
from tierline.planning.inputs import GROUPS, SOURCES, read_inputs
from tierline.planning.tables import plan_tables
from tierline.project.project import Project
from tierline.reports.columns import Row
from tierline.reports.figures import usd

_METAVARS = {"usd": "USD", "share": "SHARE", "duration": "TIME", "text": "NAME"}
_OR_FLAGS = "To plan from flags alone, give the traffic, as in --calls-per-month 100000"


def _input_options(command: Callable[..., None]) -> Callable[..., None]:
    for title, group in reversed(GROUPS.items()):
        for each in reversed(group):
            words = f"{title}: {each.label}." if title.isupper() else f"{each.label}."
            metavar = _METAVARS.get(each.form, "N")
            command = click.option(f"--{each.name}", metavar=metavar, help=words)(command)
    return command


@click.command()
@click.option(
    "--from",
    type=click.Choice(SOURCES),
    help="Where traffic comes from.  [default: flags if any describes it, else stored]",
)
@_input_options
@click.option(
    "--bench",
    "bench_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="CPU speeds, from `tierline bench --json`.",
)
@json_option
def plan(bench_path: Path | None, as_json: bool, **flags: Any) -> None:
    """CPU, GPU or API for each step: instances, monthly cost and payback.

    A flag replaces what is measured, configured or assumed. The plan lists where each figure
    came from.
    """
    given = read_inputs({k.replace("_", "-"): v for k, v in flags.items() if v is not None})
    bench = read_bench(bench_path) if bench_path else []
    try:
        path = environment.find_config()
    except ConfigError:
        if os.environ.get(environment.CONFIG):
            raise
        path = None
    config = Project(path).config if path else None
    try:
        with read_only_database() if given.is_stored else nullcontext() as database:
            figures = build_plan(given, config, database, bench)
    except Unavailable as error:
        raise Unavailable(f"{error}. {_OR_FLAGS}") from None
    if as_json:
        print_json(figures)
    elif figures["steps"]:
        _print_plan(figures)
    else:
        click.echo(f"{figures['verdict']}\n{_OR_FLAGS}.")


def _print_plan(plan: Row) -> None:
    click.secho(harmless(plan["verdict"]), bold=True)
    if traffic := plan["traffic"]:
        charged = usd(traffic["charged_monthly_usd"])
        say(f"As routed so far, these calls come to {charged} a month, before idle time.")
    for warning in plan["warnings"]:
        say(f"Warning: {warning}")
    for table in plan_tables(plan):
        click.echo()
        print_section(table)
