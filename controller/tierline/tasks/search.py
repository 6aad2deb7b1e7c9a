"""Finds tasks in bounded time, however rare they are, and says how far back it looked."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any
from uuid import UUID

from tierline.db.queries import Queries
from tierline.tasks.reading import summarise_tasks

_PATIENCE_S = 0.3
_TASKS_AT_ONCE = 20_000
_TEXTS_AT_ONCE = 250
_MOST_KEYS_TO_SORT = 2000
# Each has an index that holds little else.
_INDEXED_STATES = ("queued", "running", "waiting", "failed", "cancelled")
_NEWEST_FIRST = "ORDER BY submitted_at DESC, id DESC"


@dataclass(frozen=True)
class Search:
    only: Mapping[str, str] = field(default_factory=dict)
    """Values that columns of `tierline.tasks` must have. The names go into SQL."""
    since: date | None = None
    until: date | None = None
    name: str | None = None
    """An id, a key, or the start of a key."""
    text: str | None = None
    """In the input or the error."""
    before: UUID | None = None
    limit: int = 50


@dataclass(frozen=True)
class Found:
    tasks: list[dict[str, Any]]
    """Newest first, after any that has exactly that id or key."""
    go_on_before: UUID | None
    """None if there is nothing older to look at."""
    stopped_at: datetime | None
    """If time ran out before the page was full: when the last task looked at was submitted."""


def search_tasks(database: Queries, search: Search, patience_s: float = _PATIENCE_S) -> Found:
    give_up_s = time.monotonic() + patience_s
    ranges, tests, values = _conditions(search)
    exact: list[UUID] = []
    if search.name:
        query = f"SELECT id FROM tierline.tasks WHERE {' AND '.join(ranges + tests)}"
        named = f"{query} AND (id = :id OR key = :name) {_NEWEST_FIRST} LIMIT 1000"
        exact = [] if search.before else _ids(database, named, **values)
        # A few keys are read from their index. Many are likelier to be met among the newest.
        query = "SELECT id FROM tierline.tasks WHERE key LIKE :prefix ORDER BY key LIMIT :most"
        keyed = _ids(database, query, most=_MOST_KEYS_TO_SORT, **values)
        if len(keyed) < _MOST_KEYS_TO_SORT:
            ranges.append("id = ANY (CAST(:keyed AS uuid[]))")
            values["keyed"] = keyed
        tests.append("key LIKE :prefix AND key <> :name")
    tests.append("purpose = 'serve'")
    values["most"] = _TEXTS_AT_ONCE if search.text else _TASKS_AT_ONCE
    ids: list[UUID] = []
    before, stopped_at = search.before, None
    while stopped_at is None:
        older = (
            "(submitted_at, id) < (SELECT submitted_at, id FROM tierline.tasks WHERE id = :edge)"
        )
        where = " AND ".join(ranges + ([older] if before else []))
        stretch = f"FROM tierline.tasks WHERE {where} {_NEWEST_FIRST}"
        ids += _ids(
            database,
            f"SELECT id FROM (SELECT * {stretch} LIMIT :most) t WHERE {' AND '.join(tests)} "
            f"{_NEWEST_FIRST} LIMIT :wanted",
            wanted=search.limit + 1 - len(ids),
            edge=before,
            **values,
        )
        if len(ids) > search.limit:
            before = ids[search.limit - 1]
            break
        query = f"SELECT id, submitted_at {stretch} OFFSET :most - 1 LIMIT 2"
        edge = database.rows(query, edge=before, **values)
        if len(edge) < 2:
            before = None
            break
        before = edge[0]["id"]
        if time.monotonic() >= give_up_s:
            stopped_at = edge[0]["submitted_at"]
    return Found(summarise_tasks(database, exact + ids[: search.limit]), before, stopped_at)


def _conditions(search: Search) -> tuple[list[str], list[str], dict[str, Any]]:
    """Those that an index answers, those that each task is tested for, and their values."""
    ranges, tests = ["true"], ["NOT is_void"]
    values: dict[str, Any] = {**search.only, "since": search.since, "until": search.until}
    for name, value in search.only.items():
        is_indexed = name == "tenant" or (name == "state" and value in _INDEXED_STATES)
        (ranges if is_indexed else tests).append(f"{name} = :{name}")
    midnight = "({})::timestamp AT TIME ZONE tierline.timezone()"
    if search.since:
        ranges.append(f"submitted_at >= {midnight.format('CAST(:since AS date)')}")
    if search.until:
        ranges.append(f"submitted_at < {midnight.format('CAST(:until AS date) + 1')}")
    if search.name:
        values |= {"name": search.name, "prefix": f"{_literal(search.name)}%", "id": None}
        with suppress(ValueError):
            values["id"] = UUID(search.name)
    if text := search.text:
        # Inputs are stored with escapes, and Postgres may fold the case of ASCII alone.
        cases = {text, text.lower(), text.upper(), text.capitalize()}
        spellings = {*cases, *(json.dumps(case)[1:-1] for case in cases)}
        folded = {re.sub("[A-Z]+", lambda found: found[0].lower(), each) for each in spellings}
        values["patterns"] = [f"%{_literal(each)}%" for each in folded]
        tests.append("""lower(concat(error, ' ', input) COLLATE "C") LIKE ANY (:patterns)""")
    return ranges, tests, values


def _literal(text: str) -> str:
    return re.sub(r"[\\%_]", r"\\\g<0>", text)


def _ids(database: Queries, query: str, **values: Any) -> list[UUID]:
    return [row["id"] for row in database.rows(query, **values)]
