"""`tierline policy replay` and `tune`, which try policies on stored tasks."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.base.terminal import print_diff, print_table
from tierline.cli.display import print_json, print_paragraph, print_section, say
from tierline.cli.options import json_option, together
from tierline.cli.reading import (
    filter_option,
    period_options,
    read_only_database,
    read_seconds,
    read_selection,
)
from tierline.config.model import Config
from tierline.files.exports.output import STDOUT, opened
from tierline.project.policy_sources import PolicySources
from tierline.project.policy_text import as_yaml
from tierline.reports.figures import at_most, counted, duration, percent, read_share, usd
from tierline.reports.selection import GROUP
from tierline.tuning.curves import curve_table, describe_choice
from tierline.tuning.history import load_history
from tierline.tuning.results import tune_policy, with_money
from tierline_policies.replay import candidate
from tierline_policies.replay.history import History
from tierline_policies.routing.quality import MEASURES, Floor

_history_options = together(
    period_options,
    *map(filter_option, GROUP),
    click.option(
        "--rework-usd",
        type=click.FloatRange(0, 10**9),
        metavar="USD",
        help="What a wrong answer costs to put right.  [default: as history shows]",
    ),
    click.option(
        "--max-tasks",
        type=click.IntRange(100, 100_000),
        default=10_000,
        show_default=True,
        metavar="N",
        help="With more tasks, take a random sample.",
    ),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**31 - 1),
        default=0,
        metavar="N",
        help="Of the sample and the intervals.  [default: 0]",
    ),
)
Format = Callable[[Any], str]

_MOST_LINES = 12
_POINTS_SHOWN = 10
_ROWS: dict[str, tuple[str, Format]] = {
    "cost_per_resolved_usd": ("cost per resolved task", usd),
    "cost_per_task_usd": ("cost per task", usd),
    "rework_rate": ("rework rate", percent),
    "latency_p50_ms": ("latency p50", duration),
    "latency_p95_ms": ("latency p95", duration),
}


def _read_history(config: Config, flags: dict[str, Any]) -> History:
    if math.isnan(flags["rework_usd"] or 0):
        raise InvalidRequest("--rework-usd is not a number; give an amount, such as 2.50")
    selection = read_selection(flags)
    with read_only_database() as database:
        return load_history(
            database, config, selection, most_tasks=flags["max_tasks"], seed=flags["seed"]
        )


@click.command()
@click.argument("file")
@_history_options
@json_option
def replay(file: str, as_json: bool, **flags: Any) -> None:
    """What FILE would have cost on stored tasks, beside what they did. No model is called."""
    sources = PolicySources()
    policy = sources.file(file).policy
    history = _read_history(sources.project.config, flags)
    result = candidate.replay(history, policy, seed=flags["seed"], rework_usd=flags["rework_usd"])
    (print_json if as_json else _print_replay)(with_money(result))


@click.command()
@click.argument("file", required=False)
@click.option("--min-accuracy", metavar="SHARE", help="Against unbiased labels.")
@click.option("--max-loss", metavar="SHARE", help="Below the strong tier's accuracy.")
@click.option("--min-agreement", metavar="SHARE", help="With the strong tier.")
@click.option("--p95", metavar="TIME", help="A task's latency budget, such as 2s.")
@click.option(
    "--strong",
    metavar="TIER",
    help="The tier to escalate to.  [default: the baseline tier, else the dearest]",
)
@click.option("--step", metavar="NAME", help="Tune only this step.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write the policy here.",
)
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
@_history_options
@json_option
def tune(file: str | None, output: Path | None, force: bool, as_json: bool, **flags: Any) -> None:
    """Find the cheapest policy that meets a quality floor, as a diff to review.

    It starts from FILE, or else from the version in force, and applies nothing. The exit status
    is 1 if no policy is shown to meet the floor and the budget.
    """
    floor = _floor(flags)
    p95_ms = None if flags["p95"] is None else read_seconds("--p95", flags["p95"]) * 1000
    if output == STDOUT:
        raise InvalidRequest("the report goes to standard output; give -o a file's name")
    if output and output.exists() and not force:
        raise InvalidRequest(f"{output} exists; give another -o, or add --force to replace it")
    sources = PolicySources()
    project = sources.project
    start = sources.file(file).policy if file else sources.stored(None).policy
    history = partial(_read_history, project.config, flags)
    tuned, result = tune_policy(project, start, history, floor, p95_ms, flags)
    result["written"] = str(output) if tuned and output else None
    if tuned and output:
        with opened(output) as written:
            written.write(as_yaml(tuned).encode())
    (print_json if as_json else _print_tuning)(result)
    if result["verdict"] not in ("changed", "already_best"):
        raise SystemExit(1)


def _floor(flags: dict[str, Any]) -> Floor:
    given = {name: flags[name] for name in MEASURES if flags[name] is not None}
    if len(given) != 1:
        raise InvalidRequest("give exactly one of --min-accuracy, --max-loss and --min-agreement")
    [(name, written)] = given.items()
    if not 0 < (level := read_share(written)) < 1:
        flag = f"--{name.replace('_', '-')}"
        refusal = click.UsageError if math.isnan(level) else InvalidRequest
        raise refusal(f"{flag} {written} is not between 0 and 1; write 90% as 0.9")
    return Floor.model_validate({name: level})


def _print_replay(result: dict[str, Any], tasks_are: str = "tasks") -> None:
    click.echo(
        f"{result['version']} on {result['tasks']:,} {tasks_are} with {result['steps']:,} model "
        "steps. 95% intervals are in brackets.\n"
    )
    rows = [(*_ROWS[name], sides) for name, sides in result["figures"].items()]
    rows += [(f"steps ending on {t}", percent, sides) for t, sides in result["tier_mix"].items()]
    print_table(
        ["", "today", "candidate", "difference"],
        [
            (
                label,
                _cell(sides["today"], show),
                _cell(sides["candidate"], show),
                _cell(sides["difference"], _signed(show)),
            )
            for label, show, sides in rows
        ],
    )
    _print_list("Floors", [f"{_step(row)}: {row['message']}." for row in result["floors"]])
    _print_list("Estimated", [f"{_steps(row)}: {row['message']}." for row in result["estimates"]])
    _print_list(
        'No evidence, so "A to B" is a pair of bounds',
        [f"{_steps(row)}: {row['message']}. To know, {row['remedy']}." for row in result["gaps"]],
    )
    print_paragraph(result["notes"])


def _print_tuning(result: dict[str, Any]) -> None:
    for step in result["steps"]:
        _print_curve(step)
    if result["held_out"]:
        _print_replay(result["held_out"], tasks_are="held-out tasks")
    print_paragraph(result["notes"])
    if result["diff"]:
        print_diff(["", *result["diff"]])
    say("\n" * bool(result["steps"] or result["notes"]) + result["message"])
    if written := result["written"]:
        click.echo(f"Wrote {written}. Nothing is applied until `tierline policy apply {written}`.")
    else:
        click.echo("Add -o FILE to write it." if result["policy"] else "Nothing was written.")


def _print_curve(step: dict[str, Any]) -> None:
    table = curve_table("curve", step)
    every = -(-len(table.rows) // _POINTS_SHOWN)
    shown = [
        point
        for index, point in enumerate(table.rows)
        if index % every == 0 or point["remark"] or not point["threshold"]
    ]
    print_section(replace(table, rows=shown))
    say(f"{describe_choice(step)}\n".lstrip())


def _print_list(title: str, lines: list[str]) -> None:
    if lines:
        shown = at_most(_MOST_LINES, lines, "and {:,} more in --json")
        say("\n  ".join([f"\n{title}:", *shown]))


def _step(row: dict[str, Any]) -> str:
    return f"'{row['step']}' of {row['workflow']}"


def _steps(row: dict[str, Any]) -> str:
    return f"{_step(row)}, {counted(row['steps'], 'step')}"


def _cell(figure: dict[str, Any], show: Format) -> str:
    def span(ends: list[float | None]) -> str:
        return " to ".join("no limit" if end is None else show(end) for end in ends)

    if figure["bounds"] == [None, None]:
        return "-"
    middle = span(figure["bounds"]) if figure["value"] is None else show(figure["value"])
    return f"{middle} ({span(figure['interval'])})"


def _signed(show: Format) -> Format:
    return lambda number: ("+" if number > 0 else "-" if number < 0 else "") + show(abs(number))
