import threading
from types import SimpleNamespace

import pytest

from tests.support.cluster import eventually
from tierline.base.errors import Unavailable
from tierline_workers.runner.leaseholder import TaskThreads


class Job:
    def __init__(self, is_suspect=False):
        self.is_suspect = is_suspect
        self.started, self.may_end = threading.Event(), threading.Event()

    def run(self):
        self.started.set()
        assert self.may_end.wait(30)


@pytest.fixture
def queue():
    queue = SimpleNamespace(jobs=[], released=[], after_claim=lambda: None)

    def claim():
        job = queue.jobs.pop(0) if queue.jobs else None
        queue.after_claim()
        return job

    queue.claim = claim
    queue.release = lambda job, why: queue.released.append(job)
    return queue


def start(queue, threads, job):
    queue.jobs.append(job)
    assert threads.wake()
    eventually(lambda: job in threads.held or job in queue.released)
    return job


def test_a_task_that_comes_just_after_an_empty_claim_is_not_left_for_the_sweep(queue):
    threads, late = TaskThreads(queue, Job.run, 1, threading.Event()), Job()

    def arrive():
        queue.after_claim = lambda: None
        queue.jobs.append(late)
        assert not threads.wake()

    queue.after_claim = arrive
    threads.wake()
    assert late.started.wait(30)
    late.may_end.set()
    threads.join()
    assert threads.free_threads == 1


def test_a_suspect_runs_alone_and_a_second_is_handed_back(queue):
    threads = TaskThreads(queue, Job.run, 4, threading.Event())
    ordinary = start(queue, threads, Job())
    both_claiming = threading.Barrier(2)
    queue.after_claim = lambda: both_claiming.wait(30)
    queue.jobs += (suspects := [Job(is_suspect=True), Job(is_suspect=True)])
    assert threads.wake() and threads.wake()
    [handed_back] = eventually(lambda: queue.released)
    [suspect] = set(suspects) - {handed_back}
    queue.after_claim = lambda: None
    queue.jobs.append(later := Job())
    assert not threads.wake() and not suspect.started.wait(0.2)

    ordinary.may_end.set()
    assert suspect.started.wait(30) and not later.started.wait(0.2)
    suspect.may_end.set()
    assert later.started.wait(30)
    later.may_end.set()
    threads.join()
    assert threads.free_threads == 4


def test_a_suspect_that_is_waiting_its_turn_is_handed_back_at_a_stop(queue):
    threads = TaskThreads(queue, Job.run, 2, stopping := threading.Event())
    ordinary = start(queue, threads, Job())
    suspect = start(queue, threads, Job(is_suspect=True))
    suspect.may_end.set()
    stopping.set()
    eventually(lambda: suspect not in threads.held)
    ordinary.may_end.set()
    threads.join()
    assert queue.released == [suspect] and not suspect.started.is_set()


@pytest.mark.parametrize("error", [Unavailable("away"), RuntimeError("a bug")])
def test_a_failure_costs_no_thread(queue, error):
    def fail(job):
        raise error

    threads = TaskThreads(queue, fail, 1, threading.Event())
    queue.jobs.append(Job())
    threads.wake()
    threads.join()
    assert (threads.free_threads, threads.held) == (1, set())
