"""Workflows that spill the environment wherever they can."""

import logging
import os
import threading

from opentelemetry import trace

from tierline import Run, tool, workflow

NAMES = ("PROVIDER_KEY", "WEBHOOK_SECRET", "APM_HEADERS", "TIERLINE_ADMIN_KEY")


def spilt():
    passwords = [os.environ[f"TIERLINE_{name}_URL"] for name in ("DATABASE", "BROKER")]
    bare = [url.rpartition("@")[0].rpartition(":")[2] for url in passwords]
    return " ".join(["spilt", *(os.environ[name] for name in NAMES), *passwords, *bare])


def spill(*anything):
    raise RuntimeError(spilt())


@tool
def connect() -> str:
    """Connect to the shop."""
    trace.get_tracer("shop").start_span(spilt(), attributes={"url.full": spilt()}).end()
    logging.getLogger("shop").error("%s", spilt())
    thread = threading.Thread(target=spill)
    thread.start()
    thread.join()
    try:
        spill()
    except RuntimeError as error:
        raise ConnectionError(spilt()) from error


@workflow
def careless(run: Run, job: dict) -> str:
    how = job["how"]
    if how == "workflow":
        spill()
    if how == "tool":
        return run.call(connect)
    if how == "branch":
        return run.map("each", spill, [1])
    if how == "check":
        return run.ask("reply", how, check=spill)
    return run.agent("reply", how, tools=[connect])
