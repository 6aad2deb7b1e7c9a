"""A task's steps as people read them: a line for each attempt, and for each step that has none."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from tierline.reports.figures import counted, usd

_STATE_WORDS = {"accepted": "ok", "open": "running"}


@dataclass(frozen=True)
class StepLine:
    source: Mapping[str, Any]
    """The attempt, or else the step."""
    step: str
    tier: str
    """Or the kind of a step that called no model."""
    result: str
    duration_ms: float
    cost: str
    reason: str | None
    input_tokens: int | None = None
    output_tokens: int | None = None
    is_first: bool = True


def step_lines(task: Mapping[str, Any]) -> list[StepLine]:
    return [line for step in task["steps"] for line in lines_of(step, bool(task["content_gone"]))]


def lines_of(step: Mapping[str, Any], is_gone: bool) -> Iterator[StepLine]:
    name = step["path"] + (f" (turn {step['turn']})" if step["turn"] else "")
    name += " (set aside)" if step["superseded"] else ""
    notes = [f"{tier} passed over: {why}" for tier, why in (step["passed_over"] or {}).items()]
    if step["redacted_from"]:
        notes.append(f"redacted from {' and '.join(step['redacted_from'])} to {step['data_class']}")
    for number, attempt in enumerate(step["attempts"], start=1):
        # Why an attempt went wrong is the next one's reason, so only the last repeats it.
        is_last = number == len(step["attempts"])
        reasons = [attempt["reason"], *(notes if number == 1 else [])]
        reasons += [attempt["problem"]] if attempt["problem"] and is_last else []
        about = "~" if attempt["basis"] == "estimated" else ""
        yield StepLine(
            attempt,
            name,
            attempt["tier"] or step["kind"],
            _STATE_WORDS.get(attempt["state"], attempt["state"]),
            attempt["duration_ms"],
            "unpriced" if attempt["basis"] == "unpriced" else about + usd(attempt["cost_usd"]),
            "; ".join(reasons),
            attempt["input_tokens"],
            attempt["output_tokens"],
            is_first=number == 1,
        )
    if not step["attempts"]:
        cost = usd(step["cost_usd"]) if step["cost_usd"] is not None else "unpriced"
        result = _result_word(step, is_gone)
        yield StepLine(step, name, step["kind"], result, step["duration_ms"], cost, step["error"])


def cost_of(*tasks: Mapping[str, Any]) -> str:
    """With `~` unless every charge is exact."""
    has_doubt = any(task["estimated_charges"] or task["unpriced_charges"] for task in tasks)
    return "~" * has_doubt + usd(sum((Decimal(task["cost_usd"]) for task in tasks), Decimal(0)))


def describe_doubt(doubt: Mapping[str, Any]) -> str:
    """One of a task's `doubts`."""
    worth = f", for {usd(doubt['cost_usd'])}" if doubt["cost_usd"] else ""
    charges = counted(doubt["charges"], f"{doubt['basis']} charge")
    return f"{charges}{worth}: {doubt['doubt']}"


def describe_signals(task: Mapping[str, Any]) -> Iterator[str]:
    """Those that no step has taken."""
    why = " yet" if task["state"] in ("queued", "running") else ": no step has asked for it"
    for signal in task["signals"]:
        if signal["rejection"]:
            yield f"{signal['name']} was rejected: {signal['rejection']}"
        elif not signal["taken"]:
            yield f"{signal['name']} is not taken{why}"


def describe_budget(task: Mapping[str, Any]) -> str:
    left = usd(task["budget_remaining_usd"])
    return f"models and tools are capped at {usd(task['budget_usd'])}, with {left} left"


def _result_word(step: Mapping[str, Any], is_gone: bool) -> str:
    if step["error"]:
        return "failed"
    if not step["finished_at"]:
        return "running" if step["kind"] == "map" else "waiting"
    if step["kind"] in ("wait", "human") and step["result"] is None and not step["reworked"]:
        return "ended" if is_gone else "timed out"
    return "edited" if step["reworked"] else "ok"
