"""What a stopping runner does with its request to a pool. The test plays the worker."""

import threading
from uuid import uuid4

import pytest

from tests.support.pools import question
from tierline.db.broker import Broker
from tierline.wire.model import EngineError, ModelAnswer
from tierline_workers.celery.mailbox import Mailbox, Reply
from tierline_workers.runner.local_engine import LocalEngine


def ask_while_stopping(servers, attempt_id):
    broker, tier, stopping = Broker(servers.broker_url), uuid4().hex, threading.Event()
    broker.join_pool(tier, "worker", 60)
    stopping.set()
    engine = LocalEngine(tier, broker, stopping)
    return engine.call(question("Hello"), attempt_id=attempt_id, timeout_s=60)


def test_a_request_that_nobody_took_is_withdrawn_at_no_cost(shared_servers):
    with pytest.raises(EngineError) as raised:
        ask_while_stopping(shared_servers, "untaken")
    assert (raised.value.code, raised.value.partial) == ("stopping", None)
    assert Mailbox(Broker(shared_servers.broker_url).redis, "untaken").take_ticket("worker") is None


def test_a_request_taken_at_the_last_moment_is_waited_for(shared_servers, monkeypatch):
    look = Mailbox.holder

    def look_and_be_overtaken(mailbox):
        holder = look(mailbox)
        assert mailbox.take_ticket("worker")
        mailbox.send_reply(Reply(answer=ModelAnswer(text="Just in time")))
        return holder

    monkeypatch.setattr(Mailbox, "holder", look_and_be_overtaken)
    assert ask_while_stopping(shared_servers, "overtaken").text == "Just in time"
