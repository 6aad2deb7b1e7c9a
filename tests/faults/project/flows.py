"""The load. Every answer and tool result is unique, so a step that runs twice shows."""

import json
import time
from typing import Literal

from notes import note
from opentelemetry import trace

from tierline import Run, tool, tool_context, workflow


def in_tool():
    """Where site code sets a trap."""


@tool(cost_usd="0.0001")
def effect(key: str, work_s: float) -> str:
    span_id = f"{trace.get_current_span().get_span_context().span_id:016x}"
    once_key = tool_context().idempotency_key
    note("tool", key=key, step="effect", span_id=span_id, once_key=once_key)
    in_tool()
    time.sleep(work_s)
    return span_id


def _take_step(run, job, step):
    prompt = json.dumps({"key": job["key"], "step": step, "work_s": job["work_s"]})
    if step == "effect":
        return run.call(effect, job["key"], job["work_s"])
    if step == "sleep":
        return run.sleep("100ms")
    if step == "signal":
        return run.wait("go")
    if step == "pair":
        return run.map(step, lambda run, side: _note_step(run, job, side), ["left", "right"])
    if step == "local":
        return run.ask(step, prompt, output=Literal["yes", "no"], max_output_tokens=20)
    check = (lambda text: text.startswith("strong")) if step == "hard" else None
    return run.ask(step, prompt, check=check, max_output_tokens=50)


def _note_step(run, job, step):
    result = _take_step(run, job, step)
    note("result", key=job["key"], step=step, result=result)
    return result


def follow(run: Run, job: dict) -> dict:
    note("run", key=job["key"])
    return {step: _note_step(run, job, step) for step in job["steps"]}


ordinary = workflow(name="ordinary", budget_usd="0.05")(follow)
