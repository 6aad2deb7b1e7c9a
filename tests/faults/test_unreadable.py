"""Which messages a worker takes off its queues unread, and which it must leave alone."""

import base64
import json
from unittest.mock import Mock
from uuid import uuid4

import pytest
from celery import Celery
from kombu.transport import redis as transport
from redis import Redis

from tierline.base.errors import Unavailable
from tierline_workers.celery.worker import use_own_transport
from tierline_workers.runner.process import Runner

SUBMISSION = {"workflow": "echo", "key": "first"}
TASK = {"task": "tierline.submit", "id": "1"}
PROTOCOL_2 = [[], SUBMISSION, {}]
PROTOCOL_1 = TASK | {"args": [], "kwargs": SUBMISSION}


@pytest.fixture
def first_taken(shared_servers):
    """Gives the first body that a consumer gets, of this message and the next, and the refused."""
    app, refused = Celery(set_as_current=False), []

    @app.task(name="tierline.submit", shared=False)
    def submit():
        pass

    use_own_transport(app, lambda content, why: refused.append(content))

    def take(prefix, headers, body):
        name, url = prefix + uuid4().hex, shared_servers.broker_url
        with Redis.from_url(url) as redis:
            redis.lpush(name, envelope(name, headers, body), envelope(name, TASK, [[], {}, {}]))
        with app.connection(url) as link, link.SimpleQueue(name, no_ack=True) as queue:
            return queue.get(timeout=30).payload, refused

    return take


def envelope(queue, headers, body):
    route = {"exchange": "", "routing_key": queue}
    return json.dumps(
        {
            "body": base64.b64encode(json.dumps(body).encode()).decode(),
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": headers,
            "properties": {"body_encoding": "base64", "delivery_tag": "1", "delivery_info": route},
        }
    )


@pytest.mark.parametrize(
    ("prefix", "headers", "body"),
    [
        ("tierline.", TASK, PROTOCOL_2),
        ("a tool's own.", {}, "anything"),
    ],
)
def test_what_celery_can_read_or_is_not_ours_passes(first_taken, prefix, headers, body):
    assert first_taken(prefix, headers, body) == (body, [])


@pytest.mark.parametrize(
    "headers", [{"task": "tierline.submit"}, TASK | {"eta": "soon"}, TASK | {"timelimit": 5}]
)
def test_headers_that_celery_would_fail_on_are_refused_and_the_content_kept(first_taken, headers):
    assert first_taken("tierline.", headers, PROTOCOL_2) == ([[], {}, {}], [SUBMISSION])


@pytest.mark.parametrize("headers", [{}, TASK])
def test_protocol_1_is_refused(first_taken, headers):
    assert first_taken("tierline.", headers, PROTOCOL_1) == ([[], {}, {}], [None])


def test_other_apps_keep_kombus_transport():
    use_own_transport(ours := Celery(set_as_current=False), print)
    for url in ("redis://", "redis+socket:///unused"):
        assert type(ours.connection(url).transport) is not transport.Transport
        assert Celery(set_as_current=False).connection(url).transport.Channel is transport.Channel


def test_what_is_refused_while_postgres_is_away_is_kept_once_it_is_back():
    database = Mock(**{"rows.side_effect": [Unavailable("Postgres is away"), []]})
    Runner._refuse(Mock(_database=database), SUBMISSION, "it is no task")
    assert [call.kwargs["key"] for call in database.rows.call_args_list] == ["first", "first"]
