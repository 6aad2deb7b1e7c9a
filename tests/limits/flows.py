"""Workflows that pass on whatever they are given."""

from typing import Any

from pydantic import BaseModel

from tierline import Run, tool, workflow


class Score(BaseModel):
    score: float
    notes: Any = None


@tool
def weigh(kilograms: float, notes: Any = None) -> Any:
    """Weigh a parcel."""
    return notes


@workflow
def echo(run: Run, job: Any) -> Any:
    return job


@workflow
def reply(run: Run, text: str) -> str:
    return run.ask("reply", text, max_output_tokens=50)


@workflow
def score(run: Run, text: str) -> Score:
    return run.ask("score", text, output=Score, max_output_tokens=50)


@workflow
def assist(run: Run, text: str) -> str:
    return run.agent("assist", text, tools=[weigh], max_turns=2, max_output_tokens=50)


@workflow
def loop(run: Run, steps: int) -> int:
    for _ in range(steps):
        try:
            run.uuid()
        except Exception:
            continue
    return steps


@workflow
def spread(run: Run, items: int) -> int:
    return len(run.map("each", lambda run, item: run.ask("reply", str(item)), range(items)))


@workflow
def listen(run: Run, job: Any) -> Any:
    return run.wait("news")


@workflow
def consult(run: Run, job: Any) -> Any:
    return run.human("review", job)
