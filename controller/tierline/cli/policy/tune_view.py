"""The result of tuning, in a terminal."""

from typing import Any

import click

from tierline.base.terminal import harmless, percent, print_diff, print_table
from tierline.cli.policy.replay_view import dollars, print_notes, print_replay
from tierline.reports.figures import duration
from tierline_policies.replay.notes import MEASURE_NAMES

_POINTS_SHOWN = 10
_BAR_WIDTH = 20


def print_tuning(result: dict[str, Any]) -> None:
    for step in result["steps"]:
        _print_curve(step)
    if result["held_out"]:
        print_replay(result["held_out"], tasks_are="held-out tasks")
    print_notes(result["notes"])
    if result["diff"]:
        print_diff(["", *result["diff"]])
    click.echo("\n" * bool(result["steps"] or result["notes"]) + harmless(result["message"]))
    if written := result["written"]:
        click.echo(f"Wrote {written}. Nothing is applied until `tierline policy apply {written}`.")
    else:
        click.echo("Add -o FILE to write it." if result["policy"] else "Nothing was written.")


def _print_curve(step: dict[str, Any]) -> None:
    name, curve = MEASURE_NAMES[step["measure"]], step["curve"]
    click.echo(
        harmless(
            f"Step '{step['step']}' of {step['workflow']} (rule {step['rule']}), on "
            f"{step['steps']:,} steps; the other half is held out. A wrong answer costs "
            f"{dollars(step['rework_usd_per_wrong_answer'])} in rework.\n"
        )
    )
    every = -(-len(curve) // _POINTS_SHOWN)
    shown = [
        point
        for index, point in enumerate(curve)
        if index % every == 0 or point["is_todays"] or point["is_chosen"] or not point["threshold"]
    ]
    costs = [point["cost_per_resolved_usd"] or point["calls_usd_per_step"] for point in shown]
    print_table(
        [
            "route",
            ">threshold",
            ">cheap",
            f">{name}",
            ">step p95",
            ">calls",
            ">per resolved",
            "",
            "",
        ],
        [
            (
                ", ".join(point["route"]),
                point["threshold"],
                percent(point["cheap_share"]),
                percent(point["quality"]) + "?" * bool(point["unknown_share"]),
                duration(point["step_p95_ms"]),
                dollars(point["calls_usd_per_step"]),
                dollars(point["cost_per_resolved_usd"]),
                "#" * round(_BAR_WIDTH * max(cost, 0) / (max(costs) or 1)),
                _remarks(point),
            )
            for point, cost in zip(shown, costs, strict=True)
        ],
    )
    if any(point["unknown_share"] for point in shown):
        click.echo("? A worst case: history lacks some of these answers.")
    if name == "agreement":
        click.echo("Agreement with the strong tier is not accuracy.")
    if held_out := step["held_out_quality"]:
        low, high = map(percent, held_out["interval"])
        click.echo(f"The choice's held-out {name}: {percent(held_out['value'])} ({low} to {high}).")
    click.echo()


def _remarks(point: dict[str, Any]) -> str:
    remarks = {
        "chosen": point["is_chosen"],
        "today": point["is_todays"],
        "misses the floor": not (point["meets_floor"] or point["unknown_share"]),
        "may miss the floor": not point["meets_floor"] and point["unknown_share"],
    }
    return ", ".join(remark for remark, holds in remarks.items() if holds)
