"""One task, as `tierline show` prints it."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import click

from tierline.base.json_output import LATENCY_PARTS
from tierline.base.terminal import harmless, print_table
from tierline.cli.tasks.waterfall import waterfall
from tierline.reports.figures import duration
from tierline.reports.step_lines import (
    StepLine,
    cost_of,
    describe_budget,
    describe_doubt,
    step_lines,
)
from tierline.reports.waterfall import describe_breach

_PREVIEW_CHARACTERS = 300


def print_task(task: dict[str, Any], questions: Sequence[dict[str, Any]] = ()) -> None:
    latency = task["latency"]
    parts = [f"{p} {duration(latency[f'{p}_ms'])}" for p in LATENCY_PARTS if latency[f"{p}_ms"]]
    budget = f" ({describe_budget(task)})" if task["budget_usd"] else ""
    content_gone = _gone(task["content_gone"])
    output = _gone(task["output_gone"]) or _preview(task["output"])
    lines = {
        "task": task["id"] + (f" (key {task['key']})" if task["key"] else ""),
        "workflow": f"{task['workflow']} version {task['workflow_version']}, "
        f"policy {task['policy_version']}, tenant {task['tenant']}, feature {task['feature']}",
        "state": f"{task['state']}, {task['outcome']}" + (", reworked" if task["reworked"] else ""),
        "redo of": task["redo_of"],
        "waits for": task["waiting_for"],
        "cost": cost_of(task) + budget,
        "time": f"{duration(latency['total_ms'])} ({', '.join(parts)}); hops: {latency['hops']}",
        "trace": task["trace_id"],
        "content": content_gone and f"{content_gone}: input, prompts, answers and errors' text",
        "input": None if content_gone else _preview(task["input"]),
        "output": output if task["state"] == "completed" else None,
        "error": task["error"],
        "next": f"tierline retry {task['id']}" if _may_be_retried(task) else None,
    }
    for label, text in lines.items():
        if text:
            click.echo(f"{label:<10}{harmless(text)}")
    for doubt in task["doubts"]:
        click.echo(harmless(f"{'doubt':<10}{describe_doubt(doubt)}"))
    for question in questions:
        asked = question["question"] or _preview(question["draft"])
        click.echo(harmless(f"{'question':<10}{question['step']}: {asked}"))
        click.echo(f"{'':<10}tierline answer {question['id']} --approve | --text TEXT | JSON")
    for breach in task["breaches"]:
        click.echo(harmless(f"{'breach':<10}{describe_breach(breach)}"))
    for signal in task["signals"]:
        if not signal["taken"]:
            why = signal["rejection"]
            is_on_its_way = task["state"] in ("queued", "running")
            fate = "is not taken" + (" yet" if is_on_its_way else ": no step has asked for it")
            fate = f"was rejected: {why}" if why else fate
            click.echo(harmless(f"{'signal':<10}{signal['name']} {fate}"))
    if task["steps"]:
        click.echo()
        print_table(
            ["step", "tier", "result", ">tokens in", ">out", ">time", ">cost", "reason"],
            [_cells(line) for line in step_lines(task)],
        )
        rows, key = waterfall(task)
        click.echo()
        print_table(["call", "when", ">time", ""], rows, unbroken="when")
        click.echo(f"{key}  (without the runner's own work)")
    if task["traceback"]:
        click.echo(f"\n{harmless(task['traceback'])}")


def _may_be_retried(task: dict[str, Any]) -> bool:
    ran_here = task["policy_version"] != "outside"
    return bool(task["state"] == "failed" and ran_here and not task["content_gone"])


def _cells(line: StepLine) -> tuple[object, ...]:
    return (
        line.step if line.is_first else "",
        line.tier,
        line.result,
        line.input_tokens,
        line.output_tokens,
        duration(line.duration_ms),
        line.cost,
        line.reason,
    )


def print_event(event: dict[str, Any], *, to_stderr: bool) -> None:
    details = [
        f"{key}={', '.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in event.items()
        if key not in ("id", "type", "at")
    ]
    at = datetime.fromisoformat(event["at"]).astimezone()
    click.echo(harmless(f"{at:%H:%M:%S} {event['type']:<17} {'  '.join(details)}"), err=to_stderr)


def _gone(gone: dict[str, str] | None) -> str | None:
    return f"gone ({gone['why']} on {gone['at'][:10]})" if gone else None


def _preview(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _PREVIEW_CHARACTERS else text[:_PREVIEW_CHARACTERS] + "..."
