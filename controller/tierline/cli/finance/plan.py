"""`tierline plan`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tierline.base.errors import ConfigError, Unavailable
from tierline.base.json_output import to_json
from tierline.cli.finance.plan_view import print_plan
from tierline.cli.options import config_option, json_option
from tierline.cli.reading import read_only_database
from tierline.config import environment
from tierline.planning.bench_file import read_bench
from tierline.planning.build import build_plan
from tierline.planning.inputs import GROUPS, SOURCES, read_inputs
from tierline.project.project import Project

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
@config_option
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
    if given.is_stored:
        try:
            with read_only_database() as database:
                figures = build_plan(given, config, database, bench)
        except Unavailable as error:
            raise Unavailable(f"{error}. {_OR_FLAGS}") from None
    else:
        figures = build_plan(given, config, None, bench)
    if as_json:
        click.echo(to_json(figures, indent=2))
    elif figures["steps"]:
        print_plan(figures)
    else:
        click.echo(f"{figures['verdict']}\n{_OR_FLAGS}.")
