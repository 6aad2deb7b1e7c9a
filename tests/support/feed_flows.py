"""Workflows for the tests of the event feed."""

from typing import Literal

from tierline import Run, workflow


@workflow
def write(run: Run, job: dict) -> object:
    return run.ask(
        job.get("step", "reply"),
        job["text"],
        output=Literal["yes", "no"] if job.get("is_choice") else str,
        check=lambda text: "rude" not in text,
        max_output_tokens=50,
    )


@workflow
def write_each(run: Run, texts: list[str]) -> list[str]:
    return run.map("each", lambda run, text: run.ask("part", text), texts, concurrency=len(texts))
