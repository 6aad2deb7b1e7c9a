"""One task, as `tierline show` prints it."""

import json
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import click

from tierline.base.json_output import LATENCY_PARTS
from tierline.cli.display import print_fields, print_paragraph, print_rows
from tierline.cli.tasks.waterfall import print_waterfall
from tierline.reports.columns import Column
from tierline.reports.figures import duration
from tierline.reports.step_lines import (
    cost_of,
    describe_budget,
    describe_doubt,
    describe_signals,
    step_lines,
)
from tierline.reports.waterfall import describe_breach

_PREVIEW_CHARACTERS = 300
_STEP_COLUMNS = (
    *(Column("step", text=lambda line: line["step"] * line["is_first"]), "tier", "result"),
    *(Column("input_tokens", "Tokens in", blank=""), Column("output_tokens", "Out", blank="")),
    *(Column("duration_ms", "Time"), Column("cost", form="usd", text=itemgetter("cost"))),
    Column("reason", blank=""),
)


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
    print_fields(lines.items())
    print_fields(("doubt", describe_doubt(doubt)) for doubt in task["doubts"])
    for question in questions:
        asked = f"{question['step']}: {question['question'] or _preview(question['draft'])}"
        reply = f"tierline answer {question['id']} --approve | --text TEXT | JSON"
        print_fields([("question", asked), ("", reply)])
    print_fields(("breach", describe_breach(breach)) for breach in task["breaches"])
    print_fields(("signal", words) for words in describe_signals(task))
    if task["steps"]:
        click.echo()
        print_rows([vars(line) for line in step_lines(task)], _STEP_COLUMNS)
        click.echo()
        print_waterfall(task)
    if task["traceback"]:
        print_paragraph([task["traceback"]])


def _may_be_retried(task: dict[str, Any]) -> bool:
    ran_here = task["policy_version"] != "outside"
    return bool(task["state"] == "failed" and ran_here and not task["content_gone"])


def _gone(gone: dict[str, str] | None) -> str | None:
    return f"gone ({gone['why']} on {gone['at'][:10]})" if gone else None


def _preview(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _PREVIEW_CHARACTERS else text[:_PREVIEW_CHARACTERS] + "..."
