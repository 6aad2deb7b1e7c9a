"""One task: where its time and money went, what went in and came out, and what was said of it."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from tierline.auth.rights import Right
from tierline.base.errors import InvalidRequest
from tierline.base.json_output import LATENCY_PARTS
from tierline.base.payloads import fingerprint
from tierline.dashboard.blocks import Block, Notes, Part, Tiles
from tierline.dashboard.page import Visit, page
from tierline.dashboard.pages.product.typed_form import checked, label_form, read_label
from tierline.dashboard.words import clipped, messages_in
from tierline.ledger.outcomes import OutcomeRecord, record_outcome
from tierline.reports.columns import Column, Row, Table
from tierline.reports.figures import duration
from tierline.reports.step_lines import describe_budget, describe_doubt, describe_signals, lines_of
from tierline.reports.waterfall import PARTS, Bar, describe_breach, describe_hop, waterfall_of
from tierline.retention import erasure
from tierline.tasks import control as task_control
from tierline.tasks.control import require_own_task
from tierline.tasks.reading import find_step_to_label, read_charges, read_outcomes, read_task
from tierline.tasks.signals import QuestionFilter, list_questions

_LINES_ON_A_PAGE = 200
_ANSWER_CHARACTERS = 2000
_COLUMNS = ("step", "tier", "result", "input_tokens", "output_tokens", "duration_ms", "reason")
_FIGURES = (*_COLUMNS, "cost_usd", "hop", "started_at", *(f"{part}_ms" for part in PARTS))


@page("/tasks/{task_id}", "Task", Right.READ_TASKS, is_live=True)
def show(visit: Visit) -> list[Block]:
    task = read_task(visit.database, _own_task_id(visit))
    charges = read_charges(visit.database, task["id"])
    outcomes = read_outcomes(visit.database, task["id"])
    to_label = None
    if not task["content_gone"]:
        to_label = find_step_to_label(visit.database, task["id"], visit.query.get("step"))
    context = {
        "task": task,
        "ran_elsewhere": task["policy_version"] == "outside",
        "questions": list_questions(visit.database, QuestionFilter(task_id=task["id"], limit=5)),
        "records": len(outcomes),
        "label": to_label
        and {
            "step": to_label["path"],
            "form": label_form(to_label["request"]),
            "messages": messages_in(to_label["request"]),
            "answer": _said(to_label["result"]),
        },
    }
    return [
        Part("product/task_head.html", context),
        _tiles(task, charges),
        Notes(_warnings(task), "warning"),
        Part("product/task_content.html", context),
        _waterfall(visit, task),
        Part("product/task_forms.html", context),
        Table(
            "outcomes",
            "Outcomes and labels on record",
            outcomes,
            (
                Column("at", "When", "time"),
                "event",
                Column("human_minutes", "Minutes", "number"),
                *("value_usd", "step", "label", "source"),
            ),
            when_empty="None has been sent in.",
        ),
        Table(
            "charges",
            "Charges",
            charges,
            (
                *("step", "kind", Column("cost_usd", blank="unpriced")),
                *("basis", "doubt", "purpose", "tier", "model", "posted_at"),
            ),
            total={"cost_usd": task["cost_usd"]},
            when_empty="Nothing has been charged.",
        ),
    ]


def _tiles(task: Row, charges: Sequence[Row]) -> Tiles:
    latency = task["latency"] or {}
    parts = sorted(((latency.get(f"{p}_ms") or 0, p) for p in LATENCY_PARTS), reverse=True)
    about_cost = []
    if unpriced := sum(charge["cost_usd"] is None for charge in charges):
        about_cost.append(f"{unpriced:,} posted without a price")
    if task["budget_usd"]:
        about_cost.append(describe_budget(task).capitalize())
    attempts = sum(len(step["attempts"]) for step in task["steps"])
    escalated = sum(step["escalated"] for step in task["steps"])
    longest = ", ".join(f"{part} {duration(ms)}" for ms, part in parts[:3] if ms)
    figures = {"cost_usd": task["cost_usd"], "steps": len(task["steps"])}
    return Tiles(
        figures | {name: latency.get(name) for name in ("total_ms", "hops")},
        {
            "cost_usd": ". ".join(about_cost),
            Column("total_ms", "Time"): longest.capitalize(),
            "hops": "Round trips on the critical path",
            "steps": f"Attempts: {attempts:,}. Escalated: {escalated:,}",
        },
    )


def _warnings(task: Row) -> list[str]:
    notes = [f"Over its latency budget: {describe_breach(b)}." for b in task["breaches"]]
    notes += [f"{describe_doubt(doubt)}." for doubt in task["doubts"]]
    notes += [f"A signal for {words}." for words in describe_signals(task)]
    return notes[:10]


def _waterfall(visit: Visit, task: Row) -> Part:
    whole = waterfall_of(task)
    bars = {id(bar.source): bar for bar in whole.bars}
    queued = [(bars[id(own)], _queue_line(own)) for own in task["queued"]]
    lines = list(
        heapq.merge(queued, _lines(task, bars), key=lambda line: line[1]["figures"]["started_at"])
    )
    shown, links = visit.one_page_of(len(lines), _LINES_ON_A_PAGE, "Earlier steps", "Later steps")
    about = f"The bars span {duration(whole.width_ms)}" + ", less waits" * whole.has_cuts + "."
    if links:
        about += f" Lines {shown.start + 1:,} to {shown.stop:,} of {len(lines):,}."
    table = Table(
        "waterfall",
        "Steps",
        [line["figures"] for _, line in lines],
        _COLUMNS,
        about=about if whole.bars else "",
        when_empty="No step has run.",
    )
    links = {text: f"{url}#waterfall" for text, url in links.items()}
    context = {"table": table, "lines": lines[shown], "width_ms": whole.width_ms, "links": links}
    return Part("product/waterfall.html", context | {"parts": PARTS})


def _lines(task: Row, bars: dict[int, Bar]) -> Iterator[tuple[Bar | None, dict[str, Any]]]:
    current = [s for s in task["steps"] if s["kind"] == "model" and not s["superseded"]]
    named = Counter(name for step in current for name in {step["path"], step["name"]})
    for step in task["steps"]:
        is_model = step["kind"] == "model" and not (step["superseded"] or step["turn"])
        takes_label = is_model and named[step["path"]] == 1 and not task["content_gone"]
        for line in lines_of(step, bool(task["content_gone"])):
            attempt = line.source if step["attempts"] else {}
            figures = {name: getattr(line, name) for name in _COLUMNS} | {
                "cost_usd": line.source["cost_usd"],
                "hop": describe_hop(attempt) if attempt else None,
                "started_at": line.source["started_at"],
                **{f"{part}_ms": attempt.get(f"{part}_ms") for part in PARTS},
            }
            is_last = not attempt or attempt is step["attempts"][-1]
            answer = _result(step["result"]) if is_last else None
            yield (
                bars.get(id(line.source)),
                {
                    "figures": figures,
                    "cost": line.cost,
                    "is_first": line.is_first,
                    "is_parallel": attempt.get("on_critical_path") is False,
                    "answer": _said(attempt["answer"]) if attempt.get("tier") else answer,
                    "to_label": takes_label and line.is_first and step["path"],
                },
            )


def _queue_line(queued: Row) -> dict[str, Any]:
    figures = dict.fromkeys(_FIGURES) | {
        "step": "Waiting for a runner",
        "started_at": datetime.fromisoformat(queued["started_at"]),
        **dict.fromkeys(("duration_ms", "queue_ms"), queued["duration_ms"]),
    }
    blank = dict.fromkeys(("cost", "is_parallel", "answer", "to_label"), "")
    return {"figures": figures, "is_first": True, **blank}


def _said(answer: Row | None) -> str | None:
    """A model's text and its calls of tools."""
    calls = [f"{c['name']}({c['arguments']})" for c in (answer or {}).get("tool_calls") or []]
    text = "\n".join(filter(None, [(answer or {}).get("text"), *calls]))
    return clipped(text, _ANSWER_CHARACTERS) or None


def _result(result: Any) -> str | None:
    if isinstance(result, dict) and [*result] == ["value"]:
        result = result["value"]
    return None if result is None else clipped(result, _ANSWER_CHARACTERS)


def _own_task_id(visit: Visit) -> UUID:
    return require_own_task(visit.database, visit.caller, visit.path_params["task_id"])


@show.action("cancel", Right.RUN_TASKS)
def _cancel(visit: Visit) -> str:
    scope = erasure.task_scope(visit.database, task_id := _own_task_id(visit))
    task_control.cancel_task(visit.database, task_id)
    erasure.erase_copies(visit.database, scope, lambda: visit.broker)
    return "Cancelled. A call in flight finishes, and is charged."


@show.action("retry", Right.RUN_TASKS)
def _retry(visit: Visit) -> str:
    posted = {name: visit.form.get(name) for name in task_control.RetryOptions.model_fields}
    options = checked(task_control.RetryOptions, **posted)
    task_id = _own_task_id(visit)
    task_control.retry_task(visit.database, visit.project.catalog, task_id, options, visit.caller)
    visit.broker.wake_runners()
    return "Queued to run again."


@show.action("outcome", Right.RECORD_OUTCOMES)
def _record_outcome(visit: Visit) -> str:
    news = {name: visit.form.get(name, "") for name in ("event", "human_minutes", "value_usd")}
    if not any(news.values()):
        raise InvalidRequest("that says nothing; choose what happened, or give minutes or a value")
    return _record(visit, "The outcome", news)


@show.action("label", Right.RECORD_OUTCOMES)
def _record_label(visit: Visit) -> str:
    path = visit.form.get("step", "")
    step = find_step_to_label(visit.database, _own_task_id(visit), path)
    if step is None:
        raise InvalidRequest(f"'{path:.80}' takes no label; use the Label link of a model step")
    # Whoever opens a task has chosen it, so this is never a sample.
    news = {"step": path, "label": read_label(step["request"], visit.form), "source": "complaint"}
    return _record(visit, "The label", news)


def _record(visit: Visit, what: str, news: dict[str, Any]) -> str:
    # A form carries the number of records that its page showed. So the same form twice is one
    # record, and the same news from a later page is another.
    once = fingerprint([visit.form.get("records"), visit.caller.name, news])
    outcome = checked(OutcomeRecord, task_id=_own_task_id(visit), id=f"dashboard:{once}", **news)
    receipt = record_outcome(visit.database, visit.project.config, outcome)
    return f"{what} is recorded{'' if receipt.status == 'recorded' else ', and counts once'}."
