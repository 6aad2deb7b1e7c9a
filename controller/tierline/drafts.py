"""A draft in Redis: the text of one call in flight, keyed by its attempt.

It is only ever a beginning of the answer, and may vanish. The answer itself is in Postgres.
"""

from collections.abc import Mapping, Sequence

from redis import Redis

# Counted from the last write, so this is how long a killed writer's text outlives it.
LIFETIME_S = 10
MOST_BYTES = 256 * 2**10

# A piece is added only at the offset that its writer expects, so a draft has no gap and no repeat.
# REPL_NONE keeps it out of Redis's append-only file and replicas, which erasure cannot reach.
_UPDATE = """
redis.set_repl(redis.REPL_NONE)
for n = 1, #KEYS / 2 do
    local draft, bar, offset, piece = KEYS[2 * n - 1], KEYS[2 * n], ARGV[2 * n], ARGV[2 * n + 1]
    if piece == '' then
        redis.call('DEL', draft)
    elseif redis.call('STRLEN', draft) == tonumber(offset) and redis.call('EXISTS', bar) == 0 then
        redis.call('APPEND', draft, piece)
        redis.call('EXPIRE', draft, ARGV[1])
    end
end
"""


def update_drafts(
    redis: Redis, pieces: Mapping[str, tuple[int, bytes]], ended_ids: Sequence[str]
) -> None:
    """Adds a piece at its offset in bytes to each draft, and deletes those that have ended."""
    changes = {**pieces, **dict.fromkeys(ended_ids, (0, b""))}
    keys = [key for attempt_id in changes for key in (_key(attempt_id), _bar_key(attempt_id))]
    values = [value for change in changes.values() for value in change]
    redis.eval(_UPDATE, len(keys), *keys, LIFETIME_S, *values)


def read_drafts(redis: Redis, wanted: Sequence[Mapping[str, int]]) -> list[dict[str, str]]:
    """For each reader, what its attempts' drafts have past the bytes that it has read."""
    places = list({place for read_bytes_of in wanted for place in read_bytes_of.items()})
    reading = redis.pipeline(transaction=False)
    for attempt_id, read_bytes in places:
        reading.getrange(_key(attempt_id), read_bytes, MOST_BYTES)
    piece_at = dict(zip(places, reading.execute(), strict=True))
    return [{place[0]: piece_at[place] for place in one.items()} for one in wanted]


def bar_drafts(redis: Redis, left_s_of: Mapping[str, float]) -> None:
    """Deletes these attempts' drafts, and refuses their text for as long as each call may last."""
    barring = redis.pipeline(transaction=False)
    for attempt_id, left_s in left_s_of.items():
        barring.set(_bar_key(attempt_id), "", ex=max(int(left_s), 0) + LIFETIME_S)
        barring.delete(_key(attempt_id))
    barring.execute()


def _key(attempt_id: str) -> str:
    return f"tierline:draft:{attempt_id}"


def _bar_key(attempt_id: str) -> str:
    return f"tierline:no-draft:{attempt_id}"
