"""Every way for a call to leave its task behind. A tool that really runs leaves a file."""

import multiprocessing
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from tierline import Client, Run, as_step, tool, workflow


class Job(BaseModel):
    way: str
    tool: str
    path: str


@tool
def refund(path: str) -> None:
    Path(path).touch()


@as_step
def book(path: str) -> None:
    Path(path).touch()


def act(name, path):
    """What came of it, as text that any process can send back."""
    try:
        globals()[name](path)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "acted"


def _work():
    while True:
        job, done = _jobs.get()
        done.set_result(job())


def _serve(end, other_end):
    other_end.close()
    try:
        while True:
            end.send(act(*end.recv()))
    except EOFError:
        pass


def _start_process(method):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(theirs, ours), daemon=True).start()
    return ours


def _ask(pipe, *call):
    pipe.send(call)
    return pipe.recv()


def _by_queue(job):
    _jobs.put((job, done := Future()))
    return done


def _by_thread(*call):
    said = []
    thread = threading.Thread(target=lambda: said.append(act(*call)))
    thread.start()
    thread.join()
    return said[0]


def _by_command(*call, **options):
    code = f"import sys; sys.path = {sys.path}; import {__name__} as m; print(m.act(*{call}))"
    return subprocess.check_output([sys.executable, "-c", code], text=True, **options).strip()


def _later(name, path):
    """Once the test says so, which is after the task has ended."""

    def job():
        while not Path(f"{path}.go").exists():
            time.sleep(0.02)
        Path(f"{path}.said").write_text(act(name, path))

    threading.Thread(target=job, daemon=True).start()


_jobs = queue.Queue()
_pool = ThreadPoolExecutor(1)
_pool.submit(int).result()
threading.Thread(target=_work, daemon=True).start()

WAYS = {
    "thread": _by_thread,
    "pool": lambda *call: _pool.submit(act, *call).result(),
    "queue": lambda *call: _by_queue(lambda: act(*call)).result(),
    "fork": lambda *call: _ask(_start_process("fork"), *call),
    "spawn": lambda *call: _ask(_start_process("spawn"), *call),
    "command": _by_command,
    "bare command": lambda *call: _by_command(*call, env={}),
    "later": _later,
    "task": lambda name, path: (
        Client().submit("stray", Job(way="pool", tool=name, path=path)).result()
    ),
}


@workflow
def stray(run: Run, job: Job):
    return WAYS[job.way](job.tool, job.path)
