"""Tools that name their own fees, and a workflow that waits for signals."""

from pydantic import BaseModel, field_validator

from tierline import Run, tool, tool_context, workflow
from tierline.steps.tool_call import ToolTimedOut


def during_calls():
    """Tests replace it."""


def _charge(usd: str) -> None:
    during_calls()
    if usd == "slow":
        raise ToolTimedOut
    if usd != "0":
        tool_context().report_cost(usd)


@tool(timeout=60)
def search(usd: str) -> None:
    _charge(usd)


@tool
def scan(usd: str) -> None:
    _charge(usd)


@tool
def ping(usd: str) -> None:
    _charge(usd)


@tool(max_cost_usd="0.001")
def understated(usd: str) -> None:
    _charge(usd)


@workflow
def pay(run: Run, job: dict) -> None:
    for usd in job["fees"]:
        run.call(globals()[job["tool"]], usd)


class Note(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def _is_polite(cls, text):
        assert text != "rude"
        return text


@workflow
def consult(run: Run, job: dict) -> list:
    heard = [run.wait("word") for _ in range(job.get("waits", 0))]
    note = run.human("check", Note(text="Draft."), minutes=job.get("minutes"), timeout="1d")
    return [*heard, note]
