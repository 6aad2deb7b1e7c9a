"""A worker whose link to Redis fails for a moment, just as it finishes a message."""

from threading import Event
from unittest.mock import Mock, patch
from uuid import uuid4

import pytest
from kombu.transport import redis as transport
from redis import ConnectionError, Redis

from tierline.db.broker import Broker
from tierline.wire.model import EngineError, ModelRequest
from tierline_workers.celery.mailbox import Mailbox, Reply
from tierline_workers.celery.worker import use_own_transport
from tierline_workers.model_worker.forgetting import Forgetter
from tierline_workers.runner.local_engine import LocalEngine


def test_it_takes_the_next_message_after_a_lost_acknowledgement(shared_servers):
    use_own_transport(app := Broker(shared_servers.broker_url).app, print)
    with (
        app.connection_for_read() as link,
        link.SimpleQueue(uuid4().hex) as queue,
    ):
        queue.consumer.qos(prefetch_count=1)
        queue.put("first")
        queue.put("second")
        first = queue.get(timeout=30)
        failing = patch.object(transport.QoS, "_remove_from_indices", side_effect=ConnectionError)
        with failing, pytest.raises(ConnectionError):
            first.ack()
        assert queue.get(timeout=10).payload == "second"


def test_a_request_that_is_lost_sight_of_is_charged_as_if_a_worker_had_it(shared_servers):
    broker, attempt_id, tier = Broker(shared_servers.broker_url), uuid4().hex, uuid4().hex
    broker.join_pool(tier, "a worker", 60)
    broker.send = lambda *_, **message: broker.redis.delete(f"tierline:ticket:{attempt_id}")
    request = ModelRequest(messages=[{"role": "user", "content": "Hi"}], max_output_tokens=5)
    with pytest.raises(EngineError, match="was lost") as failure:
        LocalEngine(tier, broker, Event()).call(request, attempt_id=attempt_id, timeout_s=60)
    assert failure.value.partial.timing.inference_ms > 0


def test_its_reply_is_sent_again(shared_servers):
    with Redis.from_url(shared_servers.broker_url) as redis:
        mailbox, reply = Mailbox(redis, uuid4().hex), Reply(error_code="a code")
        redis.pipeline = Mock(side_effect=[ConnectionError, redis.pipeline()])
        mailbox.send_reply(reply)
        assert mailbox.wait_for_reply(1) == reply


@pytest.mark.parametrize("fault", ["emptied", "away"])
def test_a_worker_that_cannot_know_what_was_erased_forgets_all(shared_servers, fault):
    redis, model = Broker(shared_servers.broker_url).redis, Mock(tier=Mock(is_learned=False))
    model.forget.side_effect = lambda gone: {"read"} - gone
    forgetter = Forgetter(redis, model)
    with forgetter.reading(["read"]):
        pass
    forgetter.forget_what_is_gone()
    model.forget.assert_called_with(set())
    if fault == "emptied":
        redis.delete("tierline:warm")
    else:
        redis.zmscore = Mock(side_effect=ConnectionError)
    forgetter.forget_what_is_gone()
    model.forget.assert_called_with({"read"})
