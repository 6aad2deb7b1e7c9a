"""The attempts whose text model workers may keep warm, as a set in Redis.

A worker has no database. It adds an attempt as it reads it, and keeps its text only while it finds
it here. Whoever has the database takes out those whose content is gone. So a worker that was away
learns of an erasure before its next request, and a Redis that is empty or away permits nothing.
"""

import time
from collections.abc import Collection, Sequence

from redis import Redis

# Bounds the text of a worker that no runner tends, and the entries of one that died.
LIFETIME_S = 3600
_KEY = "tierline:warm"


def permit(redis: Redis, attempt_ids: Collection[str]) -> None:
    redis.zadd(_KEY, dict.fromkeys(attempt_ids, time.time()))


def revoke(redis: Redis, attempt_ids: Collection[str]) -> None:
    if attempt_ids:
        redis.zrem(_KEY, *attempt_ids)


def permitted_among(redis: Redis, attempt_ids: Sequence[str]) -> set[str]:
    oldest_s = time.time() - LIFETIME_S
    times = zip(attempt_ids, redis.zmscore(_KEY, list(attempt_ids)), strict=True)
    return {attempt_id for attempt_id, read_s in times if read_s and read_s > oldest_s}


def all_permitted(redis: Redis) -> list[str]:
    redis.zremrangebyscore(_KEY, "-inf", time.time() - LIFETIME_S)
    return [str(attempt_id) for attempt_id in redis.zrange(_KEY, 0, -1)]
