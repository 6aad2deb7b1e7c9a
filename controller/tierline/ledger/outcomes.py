"""Outcomes that are sent in by others than the workflow: late, twice and in any order."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from difflib import get_close_matches
from typing import Any, Literal, Self
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import field_validator, model_validator

from tierline.base.errors import Conflict, InvalidRequest, NotFound, suggest
from tierline.base.payloads import fingerprint, to_json_value
from tierline.base.validation import Minutes, Name, Strict, Usd
from tierline.config.model import Config
from tierline.db.database import Database, payload, record
from tierline.tasks.submissions import DEFAULT_TENANT, find_redone

# The end of today in any time zone.
_MOST_AHEAD = timedelta(days=2)
# How alike two names are, from 0 to 1, when one is a slip for the other.
_MISSPELLING = 0.8
# A failed task can be retried, and more of an ingested one's spans can arrive.
_STEP_NAMES = """
    SELECT workflow, state = 'completed' AND policy_version <> 'outside' AS is_over,
           coalesce(names, '{}') AS names, coalesce(paths, '{}') AS paths
    FROM tierline.tasks t, LATERAL (
        SELECT array_agg(DISTINCT name) AS names, array_agg(DISTINCT path) AS paths
        FROM tierline.steps WHERE task_id = t.id AND kind <> 'withdrawn') steps
    WHERE id = :id
"""
_WORKFLOWS_STEP_NAMES = """
    SELECT ARRAY(SELECT DISTINCT step FROM tierline.spend_sums_now
                 WHERE workflow = :workflow AND calls > 0 AND step IS NOT NULL)
"""


class OutcomeRecord(Strict):
    task_id: UUID | None = None
    key: Name | None = None
    tenant: Name | None = None
    id: Name | int | None = None
    event: Literal["resolved", "unresolved", "corrected", "reopened"] | None = None
    at: datetime | None = None
    human_minutes: Minutes | None = None
    value_usd: Usd | None = None
    step: Name | None = None
    label: Any = None
    source: Literal["census", "sample", "complaint"] = "complaint"
    redo_of: Name | None = None
    replace: bool = False
    _at_as_written: datetime | None = None

    @field_validator("at", mode="before")
    @classmethod
    def _day_means_its_end(cls, at: Any) -> Any:
        # At midnight it would lose to the workflow's own outcome of that day.
        is_a_day = isinstance(at, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", at)
        return f"{at}T23:59:59.999999" if is_a_day else at

    @model_validator(mode="after")
    def _says_something_of_a_task(self) -> Self:
        if self.task_id is None and self.key is None:
            raise ValueError("name the task, by `task_id` or by `key`")
        news = ("event", "human_minutes", "value_usd", "label", "redo_of")
        if all(getattr(self, name) is None for name in news):
            raise ValueError(f"give at least one of {', '.join(f'`{name}`' for name in news)}")
        if self.label is not None and self.step is None:
            raise ValueError("a `label` is the right answer for one step; add `step`")
        if self.at and not 1970 < self.at.year < 9999:
            raise ValueError(f"`at` reads as the year {self.at.year}; write 2026-03-31T17:05:00Z")
        # It would outrank all true news until then.
        if self.at and self.at.astimezone(UTC) > datetime.now(UTC) + _MOST_AHEAD:
            raise ValueError(f"`at` is in the future, on {self.at:%d %B %Y}; check the date")
        if self.replace and self.id is None and self.at is None:
            raise ValueError("`replace` needs the `id`, or else the `at`, of the record to replace")
        return self

    def in_utc(self, zone: str) -> Self:
        """A time with no offset is taken to be in this zone."""
        if self.at is None:
            return self
        at = self.at.replace(tzinfo=self.at.tzinfo or ZoneInfo(zone)).astimezone(UTC)
        moved = self.model_copy(update={"at": at})
        moved._at_as_written = self._at_as_written or (None if self.at.tzinfo else self.at)
        return moved


@dataclass(frozen=True)
class OutcomeReceipt:
    task_id: UUID
    status: Literal["recorded", "repeat", "differs"]
    """`differs`: an earlier record has this `id` and other content, and it stands."""


def record_outcome(
    database: Database,
    config: Config,
    outcome: OutcomeRecord,
    others: Iterable[OutcomeRecord] | None = None,
) -> OutcomeReceipt:
    """For a file's row, `others` are its task's other rows, in UTC.

    Raises NotFound, InvalidRequest or Conflict.
    """
    task_id, tenant = find_task(database, outcome)
    check_step(database, task_id, outcome.step)
    redo_of = outcome.redo_of and find_redone(database, outcome.redo_of, tenant, task_id)
    try:
        label = to_json_value(outcome.label)
    except ValueError as error:
        raise InvalidRequest(f"the label is not valid JSON ({error}); mend that value") from None
    outcome = outcome.in_utc(config.timezone)
    content = {
        "event": outcome.event,
        "at": outcome.at,
        "human_minutes": _plain(outcome.human_minutes),
        "value_usd": _plain(outcome.value_usd),
        "step": outcome.step,
        "source": outcome.source,
    }
    # Also as written, so that a change of the config's zone does not make an old file new.
    times = {outcome.at, outcome._at_as_written or outcome.at}
    said = {at: fingerprint([content | {"at": at}, label, redo_of]) for at in times}
    record_id = said[outcome.at] if outcome.id is None else f"id:{outcome.id}"
    human_usd, price = config.human_charge(outcome.human_minutes, outcome.at)
    status = database.call(
        "record_outcome",
        task_id=task_id,
        record=record(content | {"record_id": record_id, "fingerprints": [*said.values()]}),
        label=None if label is None else payload(label),
        human_usd=human_usd,
        price=record(price),
        redo_of=redo_of and UUID(redo_of),
        replace=outcome.replace,
        others=None if others is None else record([{"id": o.id, "at": o.at} for o in others]),
    )
    if status == "unclear":
        raise Conflict(
            f"`replace` fits no one record of task {task_id}, which has "
            f"{_listed(database, task_id, config.timezone)}; "
            "give one's `at` or `id`, or leave out `replace` to add this"
        )
    if status == "redo_of_another":
        raise Conflict(f"task {task_id} is already the redo of another task; leave out `redo_of`")
    return OutcomeReceipt(task_id, status)


def check_step(database: Database, task_id: UUID, step: str | None) -> None:
    """A task that may still gain steps is held against the names that its workflow has run."""
    has_step = "SELECT true FROM tierline.steps_named(:id, :step) LIMIT 1"
    if step is None or database.value(has_step, id=task_id, step=step):
        return
    [task] = database.rows(_STEP_NAMES, id=task_id)
    if task["is_over"]:
        # It may have run the step, and ended, since the first look.
        if step in task["names"] + task["paths"]:
            return
        names = task["names"] + (task["paths"] if "/" in step else [])
    else:
        names = task["names"] + database.value(_WORKFLOWS_STEP_NAMES, workflow=task["workflow"])
        step = step.rpartition("/")[2]
        if step in names or not get_close_matches(step, names, cutoff=_MISSPELLING):
            return
    fix = suggest(step, set(names)) if names else "leave out `step`"
    raise InvalidRequest(f"task {task_id} has no step '{step}'; {fix:.300}")


def _listed(database: Database, task_id: UUID, zone: str) -> str:
    query = "SELECT * FROM tierline.outcome_records WHERE task_id = :id ORDER BY at LIMIT 10"
    listed = []
    for row in database.rows(query, id=task_id):
        minutes = row["human_minutes"] and f"{row['human_minutes']} minutes"
        own_id = row["record_id"].startswith("id:") and f"id '{row['record_id'][3:]}'"
        said = ", ".join(filter(None, (row["event"], minutes, own_id))) or "no event"
        listed.append(f"{row['at'].astimezone(ZoneInfo(zone)).isoformat()} ({said})")
    return ", ".join(listed)


def price_unpriced_minutes(database: Database, config: Config) -> None:
    """Minutes that were recorded before the config had a rate."""
    query = """
        SELECT id, incurred_at, (price ->> 'minutes')::numeric AS minutes FROM tierline.charges c
        WHERE basis = 'unpriced' AND kind = 'human' AND price ->> 'minutes' IS NOT NULL
          AND NOT EXISTS (
              SELECT FROM tierline.charges WHERE corrects_id = c.id AND kind <> 'correction')
    """
    for charge in database.rows(query) if config.human_usd_per_hour else []:
        cost_usd, price = config.human_charge(charge["minutes"], charge["incurred_at"])
        database.call(
            "amend_human_charge", charge_id=charge["id"], usd=cost_usd, price=record(price)
        )


def _plain(number: Decimal | None) -> str | None:
    """So that 5 and 5.0 are one record."""
    return None if number is None else f"{number.normalize():f}"


def find_task(database: Database, outcome: OutcomeRecord) -> tuple[UUID, str]:
    """Its id and tenant."""
    wanted = {"id": outcome.task_id, "key": outcome.key, "tenant": outcome.tenant}
    given = {name: value for name, value in wanted.items() if value is not None}
    conditions = " AND ".join(f"{name} = :{name}" for name in given)
    rows = database.rows(f"SELECT id, tenant FROM tierline.tasks WHERE {conditions}", **given)
    if not rows:
        named = " and ".join(f"{name} '{value}'" for name, value in given.items())
        raise NotFound(f"there is no task with {named}; `tierline list` shows ids and keys")
    if len(rows) > 1:
        # As on submission, no tenant means the default one.
        rows = [row for row in rows if row["tenant"] == DEFAULT_TENANT]
    if not rows:
        raise InvalidRequest(f"several tenants have a task with key '{outcome.key}'; add `tenant`")
    return rows[0]["id"], rows[0]["tenant"]
