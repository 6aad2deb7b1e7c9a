"""Who takes the blame for a lost runner, and what a call costs when nobody heard its end."""

import threading
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock
from uuid import uuid4, uuid5

import pytest

from tests.support.books import Books, ask
from tests.support.cluster import eventually
from tierline.db.database import record
from tierline.steps.step import LeaseLost
from tierline.tasks.leases import sweep
from tierline.wire.model import EngineError, ModelAnswer
from tierline_workers.runner.leaseholder import TaskThreads


@pytest.fixture(scope="module")
def module_books(shared_servers, tmp_path_factory):
    with Books(shared_servers, tmp_path_factory.mktemp("books"), runner={"lease": 1}) as books:
        yield books


@pytest.fixture
def books(module_books):
    yield module_books
    module_books.during_calls = lambda: None
    module_books.sql("SELECT tierline.cancel_task(id) FROM tierline.tasks")
    module_books.sql("DELETE FROM tierline.tier_health")


def standing(books, task_id):
    [row] = books.sql("SELECT state, crashes FROM tierline.tasks WHERE id = %s", task_id)
    return row["state"], row["crashes"]


def lapse(books):
    books.sql("UPDATE tierline.tasks SET lease_expires_at = '2000-01-01' WHERE state = 'running'")
    sweep(books.database)


def test_a_task_is_failed_only_for_runners_that_it_had_to_itself(books):
    task_id = books.submit()
    for _ in range(6):
        books.leases.claim()
        lapse(books)
    assert standing(books, task_id) == ("queued", 2)
    for is_alone, then in ((True, ("queued", 3)), (False, ("queued", 3)), (True, ("failed", 4))):
        lease = books.leases.claim()
        assert lease.is_suspect and (not is_alone or books.leases.note_alone(lease))
        lapse(books)
        assert standing(books, task_id) == then
    assert not books.leases.note_alone(lease)


def begin(books, lease, scope, position):
    """Opens a tool's attempt, and gives what ends its step."""
    place = {"scope": scope, "position": position, "name": "tool", "path": "tool"}
    step = {"id": uuid5(lease.task.id, f"{scope}{position}"), "kind": "tool", "fingerprint": ""}
    attempt = {"id": uuid4(), "role": "answer", "reason": "", "hold_usd": 0, "span_name": ""}
    attempt |= {"span_id": uuid4().hex[:16], "is_overflow": False, "on_critical_path": True}
    books.database.call(
        "open_attempt",
        task_id=lease.task.id,
        fence=lease.fence,
        step=record(step | place),
        request=None,
        attempt=record(attempt),
        lifetime=timedelta(minutes=10),
    )
    return lambda: books.sql(
        "SELECT tierline.finish_step(%s, %s, 'null', NULL)", lease.task.id, step["id"]
    )


def test_a_crash_is_forgotten_only_once_each_step_that_was_in_flight_has_ended(books):
    task_id = books.submit()
    begin(books, books.leases.claim(), "", 0)
    lapse(books)
    lease = books.leases.claim()
    begin(books, lease, "", 1)()
    assert standing(books, task_id) == ("running", 1)
    begin(books, lease, "", 0)()
    assert standing(books, task_id) == ("running", 0)


def test_a_branchs_step_makes_up_for_a_crash_only_once_the_run_has_lasted(books):
    task_id = books.submit()
    books.leases.claim()
    lapse(books)
    lease = books.leases.claim()
    begin(books, lease, "0[1]/", 0)()
    assert standing(books, task_id) == ("running", 1)
    books.sql("UPDATE tierline.events SET at = at - interval '61 s' WHERE task_id = %s", task_id)
    begin(books, lease, "0[2]/", 0)()
    assert standing(books, task_id) == ("running", 0)


def test_a_claim_whose_reply_was_lost_is_handed_back_unblamed_but_not_for_ever(books):
    heard_id = books.submit()
    books.leases.claim()
    task_id = books.submit()
    for state in ["queued"] * 4 + ["running"]:
        books.database.call(
            "claim_task",
            runner_id=books.leases.runner_id,
            versions=record(books.project.catalog.versions()),
            lease=timedelta(minutes=10),
        )
        books.leases.renew([])
        assert standing(books, task_id) == ("running", 0)
        books.leases.renew([])
        assert standing(books, task_id) == (state, 0)
    assert standing(books, heard_id) == ("running", 0)


@pytest.mark.parametrize("is_reply_lost", [False, True])
def test_a_hold_taken_before_losing_the_task_is_given_back(books, monkeypatch, is_reply_lost):
    real = books.database.call_in_group

    def freeze_after_hold(function, **arguments):
        answer = real(function, **arguments)
        if function == "open_attempt":
            lapse(books)
            time.sleep(0.6)
            if is_reply_lost:
                return real(function, **arguments)
        return answer

    monkeypatch.setattr(books.database, "call_in_group", freeze_after_hold)
    task_id = books.submit(ask("reply"))
    books.sql("DELETE FROM tierline.runners")
    books.during_calls = Mock()
    with pytest.raises(LeaseLost):
        books.run_queued()
    books.during_calls.assert_not_called()
    assert books.value("SELECT sum(cost_usd) FROM finance.charges WHERE task_id = %s", task_id) == 0


@pytest.mark.parametrize(
    ("code", "output_tokens"), [("connection_lost", 999), ("timeout", 999), ("cut_stream", 1)]
)
def test_a_call_whose_end_nobody_heard_is_estimated_at_its_cap(books, code, output_tokens):
    books.during_calls = Mock(side_effect=EngineError(code, "", partial=ModelAnswer(text="Half")))
    query = "SELECT basis, output_tokens FROM finance.charges WHERE task_id = %s"
    charges = books.sql(query, books.run(ask("hard")))
    assert charges == [{"basis": "estimated", "output_tokens": output_tokens}]


@pytest.mark.parametrize("is_behind_a_suspect", [False, True])
def test_wake_ups_that_are_missed_together_each_get_a_thread(is_behind_a_suspect):
    go_on, may_end, waiting = threading.Event(), threading.Event(), []
    jobs = [Mock(is_suspect=True)] if is_behind_a_suspect else []

    def hold_up():
        waiting.append(True)
        go_on.wait(30)

    def claim():
        return jobs.pop() if jobs else hold_up()

    def run(job):
        hold_up() if job.is_suspect else may_end.wait(30)

    threads = TaskThreads(SimpleNamespace(claim=claim), run, 3, threading.Event())
    woken = 1 if is_behind_a_suspect else 3
    assert all(threads.wake() for _ in range(woken))
    eventually(lambda: len(waiting) == woken)
    jobs += (late := [Mock(is_suspect=False) for _ in range(3)])
    assert not any(threads.wake() for _ in late)
    go_on.set()
    eventually(lambda: threads.held == set(late), timeout_s=20)
    may_end.set()
    threads.join()
