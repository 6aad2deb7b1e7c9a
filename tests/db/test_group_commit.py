import subprocess
import sys
import threading

from tests.support.cluster import eventually
from tierline.db.group_commit import GroupCommit

AT_EXIT = """
import threading, time
from tierline.db.group_commit import GroupCommit

def send(calls):
    time.sleep(0.05)
    return calls

def call(number):
    threading.main_thread().join()
    print((groups.call(number) or [number])[0], end="")

groups = GroupCommit(send)
for number in range(3):
    threading.Thread(target=call, args=[number]).start()
"""


def test_calls_made_while_python_exits_all_return():
    done = subprocess.run(
        [sys.executable, "-c", AT_EXIT], capture_output=True, text=True, timeout=20
    )
    assert (sorted(done.stdout), done.stderr) == (["0", "1", "2"], "")


def test_a_sender_that_cannot_start_loses_no_answer_and_repeats_no_call(monkeypatch):
    sent, answers, plain_start = [], {}, threading.Thread.start
    monkeypatch.setattr("tierline.db.group_commit._PATIENCE_S", 20)

    def follow(number):
        answers[number] = groups.call(number)

    def send(calls):
        sent.extend(calls)
        if calls[0] % 2:
            plain_start(threading.Thread(target=follow, args=[calls[0] + 1], daemon=True))
            eventually(lambda: groups._waiting)
        return calls

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    groups = GroupCommit(send)
    with monkeypatch.context() as patched:
        patched.setattr(threading.Thread, "start", refuse)
        assert groups.call(1) == [1]
    assert groups.call(3) == [3]
    eventually(lambda: len(answers) == 2)
    assert (sent, answers) == ([1, 3, 4], {2: (), 4: [4]})
