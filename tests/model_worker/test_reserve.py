"""Who unloads and who loads, on a real Redis."""

from uuid import uuid4

import pytest

from tests.support.cluster import local_tier
from tierline.db.broker import Broker, tier_queue
from tierline.engines.registry import read_tier
from tierline_workers.model_worker.loading import Reserve, loaded_key


@pytest.fixture
def redis(shared_servers):
    return Broker(shared_servers.broker_url).redis


@pytest.fixture
def tier():
    return uuid4().hex


@pytest.fixture
def workers(redis, tier):
    def start(keep_warm):
        started = [Reserve(redis, tier, n, keep_warm=keep_warm, lapses_after_s=60) for n in "abc"]
        for worker in started:
            worker.renew()
        return started

    return start


def joins(workers, backlog_s=0):
    return [worker.join_if_needed(load_s=30, backlog_s=backlog_s)[0] for worker in workers]


def test_the_reserve_stays_and_one_worker_replaces_a_dead_member(workers, redis, tier):
    a, b, c = workers(keep_warm=1)
    assert [worker.leave_if_spare() for worker in (a, b, c)] == [True, True, False]
    a.renew()
    assert redis.zrange(loaded_key(tier), 0, -1) == ["c"]
    assert joins([a, b]) == [False, False]
    redis.zadd(loaded_key(tier), {"c": 1})
    assert joins([a, b]) == [True, False]


def test_a_request_loads_one_worker_and_a_lasting_queue_one_more_at_a_time(workers, redis, tier):
    a, b, c = workers(keep_warm=0)
    assert all(worker.leave_if_spare() for worker in (a, b, c))
    assert joins([a, b, c], backlog_s=31) == [False] * 3
    redis.lpush(tier_queue(tier), "request")
    assert joins([a, b, c]) == [True, False, False]
    assert not a.leave_if_spare()
    assert joins([b, c], backlog_s=31) == [False, False]
    redis.delete(f"tierline:loading:{tier}")
    assert joins([b, c], backlog_s=29) == [False, False]
    assert joins([b, c], backlog_s=31) == [True, False]


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"keep_warm": 1}, "add it, or remove `keep_warm`"),
        ({"unload_after": "soon"}, "write it as 250ms"),
        ({"unload_after": "1m", "engine": "openai"}, "for the llama.cpp engine only"),
    ],
)
def test_mistaken_keys_are_refused(keys, fix):
    tier = local_tier(**keys)
    del tier["threads"]
    with pytest.raises(ValueError, match=fix):
        read_tier(tier)
