"""One task, as `tierline show` prints it: its fields, its waterfall and its feed."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from operator import itemgetter
from typing import Any

import click

from tierline.base.json_output import LATENCY_PARTS
from tierline.base.terminal import harmless, print_table, table_width
from tierline.cli.display import can_draw, print_fields, print_paragraph, print_rows, say
from tierline.reports.columns import Column
from tierline.reports.figures import duration
from tierline.reports.step_lines import (
    cost_of,
    describe_budget,
    describe_doubt,
    describe_signals,
    step_lines,
)
from tierline.reports.waterfall import PARTS, describe_breach, waterfall_of

_PREVIEW_CHARACTERS = 300
_STEP_COLUMNS = (
    *(Column("step", text=lambda line: line["step"] * line["is_first"]), "tier", "result"),
    *(Column("input_tokens", "Tokens in", blank=""), Column("output_tokens", "Out", blank="")),
    *(Column("duration_ms", "Time"), Column("cost", form="usd", text=itemgetter("cost"))),
    Column("reason", blank=""),
)
_MOST_CELLS, _FEWEST_CELLS = 40, 20
# A length, and the gaps between columns.
_MARGIN_CELLS = 14
_GLYPHS = dict(zip(PARTS, "\u00b7\u2591\u2588\u2593", strict=True))
_ASCII_GLYPHS = dict(zip(PARTS, ".~#=", strict=True))
# Deeper than an event's line, so that a model's text cannot pass for one.
_NEW_LINE = "\n" + " " * 27


def print_task(task: dict[str, Any], questions: Sequence[dict[str, Any]] = ()) -> None:
    latency = task["latency"]
    parts = [f"{p} {duration(latency[f'{p}_ms'])}" for p in LATENCY_PARTS if latency[f"{p}_ms"]]
    budget = f" ({describe_budget(task)})" if task["budget_usd"] else ""
    content_gone = _gone(task["content_gone"])
    output = _gone(task["output_gone"]) or _preview(task["output"])
    ran_here = task["policy_version"] != "outside"
    may_be_retried = task["state"] == "failed" and ran_here and not content_gone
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
        "next": f"tierline retry {task['id']}" if may_be_retried else None,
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
        _print_waterfall(task)
    if task["traceback"]:
        print_paragraph([task["traceback"]])


def _gone(gone: dict[str, str] | None) -> str | None:
    return f"gone ({gone['why']} on {gone['at'][:10]})" if gone else None


def _preview(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _PREVIEW_CHARACTERS else text[:_PREVIEW_CHARACTERS] + "..."


def _print_waterfall(task: dict[str, Any]) -> None:
    glyphs = _GLYPHS if can_draw() else _ASCII_GLYPHS
    whole = waterfall_of(task)
    bars = whole.bars
    label_cells = max((len(bar.label) for bar in bars), default=0)
    note_cells = max((len(bar.note) for bar in bars), default=0)
    spare_cells = table_width() - label_cells - note_cells - _MARGIN_CELLS
    cells = min(max(spare_cells, _FEWEST_CELLS), _MOST_CELLS)
    cell_ms = whole.width_ms / cells
    rows = []
    for bar in bars:
        edge_ms = bar.start_ms
        drawn = " " * min(round(edge_ms / cell_ms), cells - 1)
        indent = len(drawn)
        for part, part_ms in bar.parts.items():
            edge_ms += part_ms
            drawn += glyphs[part] * (min(round(edge_ms / cell_ms), cells) - len(drawn))
        if len(drawn) == indent:
            drawn += glyphs[max(bar.parts, key=bar.parts.__getitem__)] if bar.parts else "|"
        rows.append((bar.label, drawn, duration(bar.length_ms), bar.note))
    key = [f"{glyph} {part}" for part, glyph in glyphs.items()]
    key += ["| a wait, not to scale"] * whole.has_cuts
    print_table(["call", "when", ">time", ""], rows, unbroken="when")
    say("  ".join([*key, "(without the runner's own work)"]))


def print_feed(events: Iterable[dict[str, Any]], *, to_stderr: bool) -> None:
    """A draft's text runs on in one paragraph, until anything else has to be printed."""
    running_on = None
    begun = set()
    try:
        for event in events:
            attempt_id = event.pop("attempt_id", None)
            is_text = event["type"] == "text"
            if running_on and not (is_text and attempt_id == running_on and not event["replace"]):
                click.echo(err=to_stderr)
                running_on = None
            if not is_text:
                say(_line(event, _details(event)), err=to_stderr)
                continue
            again = ", from the start" if event["replace"] else ", continued"
            note = again if attempt_id in begun else ""
            heading = "" if running_on else _line(event, f"{event['step']}{note}: ")
            text = event["text"].replace("\r", "").replace("\n", _NEW_LINE)
            click.echo(harmless(heading + text), nl=False, err=to_stderr)
            running_on = attempt_id
            begun.add(attempt_id)
    finally:
        if running_on:
            click.echo(err=to_stderr)


def _details(event: dict[str, Any]) -> str:
    return "  ".join(
        f"{key}={', '.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in event.items()
        if key not in ("id", "type", "at")
    )


def _line(event: dict[str, Any], text: str) -> str:
    return f"{datetime.fromisoformat(event['at']).astimezone():%H:%M:%S} {event['type']:<17} {text}"
