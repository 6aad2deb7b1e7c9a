"""Calls that leave their task's context behind. tests/stack has the same on a real runner."""

import contextvars
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.stray_flows import WAYS, book, stray
from tierline import ToolError, workflow
from tierline.testing import run_workflow

REFUSAL = "'book' was called without its task.*copy_context"


def run(body):
    return run_workflow(workflow(lambda run, _: body(run)), {})


@pytest.mark.parametrize("way", ["thread", "pool", "queue"])
def test_as_step_on_a_bare_thread_fails_the_task_even_if_its_error_is_swallowed(way, tmp_path):
    path = tmp_path / "booked"
    with pytest.raises(AssertionError, match=REFUSAL):
        run_workflow(stray, {"way": way, "tool": "book", "path": str(path)})
    assert not path.exists()


@pytest.mark.parametrize("way", ["fork", "command"])
def test_as_step_is_refused_in_a_child_process(way, tmp_path):
    said = []

    def body(run):
        if not said:
            said.append(WAYS[way]("book", str(tmp_path / "booked")))

    assert run(body).steps == []
    assert said[0].startswith("ToolError: tool 'book' was called without its task")
    assert not (tmp_path / "booked").exists()


def test_a_forked_child_cannot_use_run():
    def child(run, pipe):
        try:
            pipe.send(str(run.uuid()))
        except RuntimeError as error:
            pipe.send(str(error))

    def body(run):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=child, args=(run, theirs)).start()
        theirs.close()
        return ours.recv()

    assert "`run` was used in another process" in run(body).output


def test_as_step_is_a_step_on_a_thread_that_is_given_the_context(tmp_path):
    def body(run):
        with ThreadPoolExecutor() as pool:
            pool.submit(contextvars.copy_context().run, book, str(tmp_path / "booked")).result()

    assert [step.path for step in run(body).steps] == ["book"]


def test_the_context_of_a_task_that_has_ended_journals_nothing_in_it(tmp_path):
    contexts = []
    run(lambda run: contexts.append(contextvars.copy_context()))

    def body(run):
        with pytest.raises(ToolError, match=REFUSAL):
            contexts[0].run(book, str(tmp_path / "booked"))

    with pytest.raises(AssertionError, match=REFUSAL):
        run(body)


def test_as_step_is_plain_again_on_any_thread_once_no_task_runs(tmp_path):
    run(lambda run: None)
    thread = threading.Thread(target=book, args=[str(tmp_path / "booked")])
    thread.start()
    thread.join()
    assert (tmp_path / "booked").exists()
    assert WAYS["fork"]("book", str(tmp_path / "booked")) == "acted"
