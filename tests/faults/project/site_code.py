"""Starts a real worker, with its calls wrapped from outside so that a task can carry a trap.

A trap is [what happens, where], and springs once. The product has no hook for any of this.
"""

import signal
import sys
import threading
from pathlib import Path

from notes import note

from tierline.base.errors import Unavailable
from tierline_workers.__main__ import main

_WRITES = {"open_attempt": "hold", "settle_attempt": "settle", "finish_task": "end"}
_thread = threading.local()


def springs_at(point):
    job = getattr(_thread, "job", {})
    act, where = job.get("trap") or (None, None)
    if where != point:
        return False
    try:
        Path(__file__).with_name(f"{job['key']}.sprung").touch(exist_ok=False)
    except FileExistsError:
        return False
    if act == "lose the reply":
        raise Unavailable("the reply was lost")
    if act in ("crash", "freeze"):
        note("loss")
        signal.raise_signal(signal.SIGKILL if act == "crash" else signal.SIGSTOP)
    return True


def wrap(owner, name):
    def install(wrapper):
        real = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))

    return install


def set_traps():
    import flows

    from tierline.db.broker import GENERATE, Broker
    from tierline.db.database import Database
    from tierline.wire.chat_stream import Completion

    flows.in_tool = lambda: springs_at("in a tool's call")

    @wrap(Database, "call_in_group")
    def write(real, database, function, **arguments):
        if function == "claim_task":
            row = real(database, function, **arguments)
            _thread.job = row["input"] if row else {}
            springs_at("after the claim")
            return row
        if function == "submit_task":
            _thread.job = {} if "--config=steady.yaml" in sys.argv else arguments["input"].obj
            springs_at("before a message is stored")
            return real(database, function, **arguments)
        if function == "open_attempt":
            _thread.kind = arguments["step"].obj["kind"]
        whose = "the task" if function == "finish_task" else f"a {getattr(_thread, 'kind', '')}"
        springs_at(f"before {whose}'s {_WRITES.get(function)}")
        answer = real(database, function, **arguments)
        springs_at(f"after {whose}'s {_WRITES.get(function)}")
        return answer

    @wrap(Completion, "add")
    def read(real, *args):
        springs_at("in a model's call")
        return real(*args)

    @wrap(Broker, "send")
    def send(real, broker, name, *args, **kwargs):
        if name == GENERATE and springs_at("a request to a model worker"):
            real(broker, name, *args, **kwargs)
        return real(broker, name, *args, **kwargs)


def note_generations():
    from tierline_workers.celery.mailbox import Mailbox

    @wrap(Mailbox, "take_ticket")
    def take(real, mailbox, taker):
        if (left_s := real(mailbox, taker)) is not None:
            note("generation", attempt_id=mailbox._ticket_key.rpartition(":")[2])
        return left_s


if __name__ == "__main__":
    (set_traps if sys.argv[1] == "runner" else note_generations)()
    main()
