"""A draft in Redis: the text of one call in flight, keyed by its attempt.

It is written only while a reader asks for it. It is only ever a beginning of the answer, and may
vanish. The answer itself is in Postgres.
"""

from collections.abc import Mapping, Sequence

from redis import Redis

# Counted from the last write, so this is how long a killed writer's text outlives it.
LIFETIME_S = 10
MOST_BYTES = 256 * 2**10
# A reader asks again at each look, and a draft goes this long after its last reader.
_WISH_LIFETIME_S = 2

# Each script takes the three `_keys` of every attempt.
# REPL_NONE keeps a draft out of Redis's append-only file and replicas, which erasure cannot reach.
_FOR_EACH = """
redis.set_repl(redis.REPL_NONE)
local found = {{}}
for n = 1, #KEYS / 3 do
    local draft, wish, bar = KEYS[3 * n - 2], KEYS[3 * n - 1], KEYS[3 * n]
    local is_wanted = redis.call('EXISTS', wish) == 1 and redis.call('EXISTS', bar) == 0
    {}
end
return found
"""
_READ = _FOR_EACH.format(f"""
    redis.call('SET', wish, '', 'EX', {_WISH_LIFETIME_S})
    found[n] = redis.call('GETRANGE', draft, ARGV[n], {MOST_BYTES})
""")
_MEASURE = _FOR_EACH.format("""
    if not is_wanted then redis.call('DEL', draft) end
    found[n] = is_wanted and redis.call('STRLEN', draft) or -1
""")
# A piece is added only at the offset that its writer expects, so a draft has no gap and no repeat.
_UPDATE = _FOR_EACH.format(f"""
    local offset, piece = ARGV[2 * n - 1], ARGV[2 * n]
    if piece == '' then
        redis.call('DEL', draft)
    elseif is_wanted and redis.call('STRLEN', draft) == tonumber(offset) then
        redis.call('APPEND', draft, piece)
        redis.call('EXPIRE', draft, {LIFETIME_S})
    end
""")


def read_drafts(redis: Redis, wanted: Sequence[Mapping[str, int]]) -> list[dict[str, str]]:
    """For each reader, what its attempts' drafts have past the bytes that it has read.

    To read a draft is also to ask for it.
    """
    places = list({place for read_bytes_of in wanted for place in read_bytes_of.items()})
    keys = _keys([attempt_id for attempt_id, _ in places])
    pieces = redis.eval(_READ, len(keys), *keys, *(read_bytes for _, read_bytes in places))
    piece_at = dict(zip(places, pieces, strict=True))
    return [{place[0]: piece_at[place] for place in one.items()} for one in wanted]


def measure_wanted_drafts(redis: Redis, attempt_ids: Sequence[str]) -> dict[str, int]:
    """The bytes that Redis has of each draft that a reader asks for. Deletes the others."""
    keys = _keys(attempt_ids)
    sizes = zip(attempt_ids, redis.eval(_MEASURE, len(keys), *keys), strict=True)
    return {attempt_id: size_bytes for attempt_id, size_bytes in sizes if size_bytes >= 0}


def update_drafts(
    redis: Redis, pieces: Mapping[str, tuple[int, bytes]], ended_ids: Sequence[str]
) -> None:
    """Adds a piece at its offset in bytes to each draft, and deletes those that have ended."""
    changes = {**pieces, **dict.fromkeys(ended_ids, (0, b""))}
    keys = _keys(list(changes))
    redis.eval(_UPDATE, len(keys), *keys, *(part for change in changes.values() for part in change))


def bar_drafts(redis: Redis, left_s_of: Mapping[str, float]) -> None:
    """Deletes these attempts' drafts, and refuses their text for as long as each call may last."""
    barring = redis.pipeline(transaction=False)
    for attempt_id, left_s in left_s_of.items():
        draft, _, bar = _keys([attempt_id])
        barring.set(bar, "", ex=max(int(left_s), 0) + LIFETIME_S)
        barring.delete(draft)
    barring.execute()


def _keys(attempt_ids: Sequence[str]) -> list[str]:
    kinds = ("draft", "draft-wish", "no-draft")
    return [f"tierline:{kind}:{attempt_id}" for attempt_id in attempt_ids for kind in kinds]
