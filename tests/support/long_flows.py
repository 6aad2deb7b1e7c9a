"""Workflows that wait, branch and reach out. They lie beside flows.py in a test's project."""

import asyncio
import threading
import time

from flows import HERE, find_order, latch, needs_file
from pydantic import BaseModel, field_validator

from tierline import AnswerRejected, Run, ToolError, image, tool, tool_context, workflow


class Reply(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def _is_not_spam(cls, text):
        assert text != "spam", "that is spam"
        return text


@workflow
def converse(run: Run, job: dict) -> list:
    if job.get("latch"):
        run.call(latch, job["latch"])
    replies = [run.wait("reply", output=Reply, timeout=job.get("timeout")) for _ in range(job["n"])]
    return [reply and reply.text for reply in replies]


@workflow
def approve(run: Run, job: dict) -> object:
    draft = run.ask("draft", "Write.", max_output_tokens=20)
    options = {"output": bool} if job.get("yes_or_no") else {}
    final = run.human(
        "approve",
        draft,
        question="Send it?",
        minutes=job.get("minutes"),
        timeout=job.get("timeout"),
        **options,
    )
    run.resolve()
    return final


@workflow(data_class="pii")
def approve_privately(run: Run, job: dict) -> object:
    return run.human("approve", "Dear Ms Secret")


@workflow
def nap(run: Run, job: dict) -> float:
    before, token = run.now(), run.uuid()
    run.ask("before", f"{before} {token}", max_output_tokens=20)
    run.sleep("2s")
    return (run.now() - before).total_seconds()


@workflow
def review(run: Run, job: dict) -> list:
    def one(run: Run, clause: str) -> str:
        risk = run.ask("risk", clause, max_output_tokens=20)
        if clause.startswith("latch"):
            run.call(latch, clause)
        if clause.startswith("file"):
            run.call(needs_file, clause)
        return run.human("approve", risk) if clause.startswith("ask") else risk

    results = run.map(
        "clauses",
        one,
        job["clauses"],
        concurrency=job.get("at_once", 8),
        return_exceptions=job.get("lenient", False),
    )
    return [type(r).__name__ if isinstance(r, Exception) else r for r in results]


@workflow(budget_usd="0.005")
def spend_widely(run: Run, job: dict) -> int:
    orders = map(str, range(12))
    results = run.map(
        "orders", lambda run, n: run.call(find_order, n), orders, return_exceptions=True
    )
    return sum(not isinstance(result, Exception) for result in results)


@workflow
def swallow(run: Run, job: dict) -> str:
    while True:
        try:
            return run.wait("reply")
        except BaseException:
            if not job.get("forever"):
                return "went on"


@tool(region="us", max_cost_usd="0.01")
async def search(query: str) -> str:
    await asyncio.sleep(0.2)
    tool_context().report_cost("0.004")
    tool_context().report_server_time(50)
    return "found"


@tool(cost_usd="0.001", retries=2, retry_delay="10ms", timeout="300ms")
def flaky(name: str) -> int:
    with (HERE / name).open("a") as runs:
        runs.write(tool_context().idempotency_key + "\n")
    count = len((HERE / name).read_text().split())
    if count == 1:
        raise ConnectionError("reset")
    time.sleep(5 if count == 2 else 0)
    return count


@workflow
def use_tool(run: Run, job: dict) -> object:
    try:
        return run.call({"search": search, "flaky": flaky}[job["tool"]], job["argument"])
    except ToolError as error:
        return str(error)


_all_three = threading.Barrier(3)


def meet(name: str) -> str:
    """Returns only when three calls run at once."""
    _all_three.wait(20)
    time.sleep(0.3)
    return f"met {name}"


@workflow
def gather(run: Run, job: dict) -> str:
    return run.agent("plan", "Go.", tools=[meet], max_output_tokens=50)


@workflow
def look(run: Run, job: dict) -> str:
    photo = image(b"\x89PNG" + bytes(200_000))
    return run.ask("reply", ["What is this?", photo], max_output_tokens=20)


@workflow(data_class="pii")
def redact(run: Run, job: dict) -> list:
    first = run.ask("summarise", "Dear [name]", redacted_as=job["as"], max_output_tokens=20)
    return [first, run.ask("reply", "Dear Ms Secret", max_output_tokens=20)]


def _ask(run: Run, job: dict) -> str:
    return run.ask(
        job["step"],
        job.get("text", "Hi"),
        kind=job.get("kind"),
        check=lambda text: "rude" not in text,
        max_output_tokens=job.get("cap", 50),
    )


@workflow
def ask(run: Run, job: dict) -> str:
    try:
        return _ask(run, job)
    except AnswerRejected as error:
        return f"caught: {error}"


@workflow(latency_budget={"total": "3s"})
def chain(run: Run, job: dict) -> list:
    return [_ask(run, {"step": "link"}) for _ in range(5)]


@workflow(latency_budget={"total": "3s"})
def essay(run: Run, job: dict) -> str:
    return _ask(run, {"step": "essay", "text": "Write at length.", "cap": 500})


@workflow(latency_budget={"hops": 2})
def few_hops(run: Run, job: dict) -> list:
    return [_ask(run, {"step": "hop", "text": "Say one word.", "cap": 30}) for _ in range(3)]


@workflow
def fall_back(run: Run, job: dict) -> str:
    try:
        return run.call(find_order, "missing").id
    except ToolError:
        notes = run.ask("notes", "Take notes.", max_output_tokens=20)
        return notes + run.call(needs_file, job["file"])


@workflow
def own_client(run: Run, job: dict) -> str:
    try:
        chat = run.openai_client("chat").chat.completions
        reply = chat.create(model="any", messages=[{"role": "user", "content": "Hi"}])
        return reply.choices[0].message.content
    finally:
        run.now()


@workflow
def read_then_wait(run: Run, job: dict) -> list:
    def one(run: Run, name: str) -> str:
        return run.human("approve", (HERE / name).read_text())

    return run.map("files", one, job["files"])
