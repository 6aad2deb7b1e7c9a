"""Records a help desk's export, with the same result in any order of its rows."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path
from typing import Any, get_args
from uuid import UUID

from pydantic import ValidationError

from tierline.base.errors import Conflict, InvalidRequest, NotFound, Unavailable, suggest
from tierline.base.validation import describe
from tierline.config.model import Config
from tierline.db.database import Database
from tierline.ledger.outcomes import OutcomeRecord, check_step, find_task, record_outcome
from tierline.tables.rows import RowResult, by_line, lines_named, plain_name
from tierline.tables.sheet import Column, read_sheet
from tierline.tables.table import TableOptions

EVENTS: tuple[str, ...] = get_args(get_args(OutcomeRecord.model_fields["event"].annotation)[0])
COLUMNS = (
    Column("task_id"),
    Column("key", aliases=["task_key"]),
    Column("tenant"),
    Column("id"),
    Column("event"),
    Column("at", "moment"),
    Column("human_minutes", "number"),
    Column("value_usd", "money"),
    Column("step"),
    Column("label", "json"),
    Column("source"),
    Column("redo_of"),
)
_STATEMENTS = ("event", "human_minutes", "value_usd", "label", "redo_of")
# Exports often leave out the seconds.
_CLOCK_SLACK = timedelta(minutes=1)


@dataclass(frozen=True, eq=False)
class _Matched:
    """Told apart by identity, since the rows of a JSON array can share a line."""

    line: int
    task_id: UUID
    outcome: OutcomeRecord

    def result(self, status: str, problem: str | None = None) -> RowResult:
        values = self.outcome.model_dump(exclude_none=True, exclude={"replace"})
        values["task_id"] = self.task_id
        return RowResult(self.line, status, problem, values)


@dataclass
class OutcomeFile:
    path: Path
    options: TableOptions
    tenant: str | None = None
    """For the rows that name none."""
    event_words: Mapping[str, str] = field(default_factory=dict)
    """By a help desk's word, the event that it means; an empty one means none."""
    replace: bool = False
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._events = {event: event for event in EVENTS}
        for word, event in self.event_words.items():
            if event and event.casefold() not in EVENTS:
                raise InvalidRequest(f"--event: '{event}' is no event; {suggest(event, EVENTS)}")
            self._events[plain_name(word) or word] = event.casefold()

    def record(self, database: Database, config: Config, *, dry_run: bool) -> list[RowResult]:
        """A status is recorded, repeat, differs, unknown, refused, skipped or, if dry, sound."""
        sheet = read_sheet(self.path, COLUMNS, self.options, [("key", "task_id"), _STATEMENTS])
        self.notes += sheet.notes
        if "at" not in sheet.headers:
            self.notes.append("There is no column 'at', so new outcomes are dated now.")
        results = list(sheet.problems)
        matched = []
        for row in sheet.rows:
            found = self._match(database, config, row)
            if isinstance(found, RowResult):
                results.append(found)
            else:
                matched.append(found)
        clashes = _clashes(matched)
        self._note_equal_minutes(matched)
        self._note_early_times(database, matched)
        by_task = defaultdict(list)
        for entry in matched:
            by_task[entry.task_id].append(entry)
        for entry in matched:
            if entry in clashes:
                results.append(entry.result("refused", clashes[entry]))
            elif dry_run:
                results.append(entry.result("sound"))
            else:
                others = by_task[entry.task_id] if self.replace else []
                outcomes = [other.outcome for other in others if other is not entry]
                results.append(self._record(database, config, entry, outcomes))
        return by_line(results)

    def _match(self, database: Database, config: Config, row: RowResult) -> _Matched | RowResult:
        values = {name: value for name, value in row.values.items() if value is not None}
        try:
            if (outcome := self._outcome(values, config)) is None:
                return RowResult(row.line, "skipped", None, values)
            task_id, _ = find_task(database, outcome)
            check_step(database, task_id, outcome.step)
            return _Matched(row.line, task_id, outcome)
        except NotFound as error:
            return RowResult(row.line, "unknown", str(error), values)
        except InvalidRequest as error:
            return RowResult(row.line, "refused", str(error), values)

    def _outcome(self, values: dict[str, Any], config: Config) -> OutcomeRecord | None:
        """None for a row that has only a word that stands for no event."""
        fields = {"tenant": self.tenant, "replace": self.replace} | values
        if word := values.get("event"):
            if (event := self._events.get(plain_name(word) or word)) is None:
                raise InvalidRequest(
                    f"'{word:.60}' is not one of {', '.join(EVENTS)}; say what it means with "
                    f"--event '{word:.60}=EVENT', or that it means none with --event '{word:.60}='"
                )
            fields["event"] = event or None
            if all(fields.get(name) is None for name in _STATEMENTS):
                return None
        if "source" in values:
            fields["source"] = values["source"].casefold()
        return outcome_from(fields, config)

    def _note_equal_minutes(self, matched: list[_Matched]) -> None:
        lines = defaultdict(list)
        for entry in matched:
            if entry.outcome.human_minutes and entry.outcome.id is None:
                lines[entry.task_id, _content(entry.outcome)].append(entry.line)
        if equal := sorted(line for same in lines.values() if len(same) > 1 for line in same):
            self.notes.append(
                f"Equal rows count once, and so do their minutes ({lines_named(equal)}). "
                "If they are separate work, give each an id."
            )

    def _note_early_times(self, database: Database, matched: list[_Matched]) -> None:
        query = "SELECT id, submitted_at FROM tierline.tasks WHERE id = ANY (CAST(:ids AS uuid[]))"
        rows = database.rows(query, ids=list({entry.task_id for entry in matched}))
        earliest = {row["id"]: row["submitted_at"] - _CLOCK_SLACK for row in rows}
        early = [
            entry.line
            for entry in matched
            if (at := entry.outcome.at) and at < earliest.get(entry.task_id, at)
        ]
        if early:
            self.notes.append(
                f"Some rows are dated before their task was submitted ({lines_named(early)}). "
                "Check --dates, the config's `timezone` and the keys."
            )

    def _record(
        self, database: Database, config: Config, entry: _Matched, others: list[OutcomeRecord]
    ) -> RowResult:
        try:
            status = record_outcome(database, config, entry.outcome, others).status
        except NotFound as error:
            return entry.result("unknown", str(error))
        except (InvalidRequest, Conflict) as error:
            return entry.result("refused", str(error))
        except Unavailable as error:
            raise Unavailable(f"stopped at {self.path}:{entry.line}: {error}") from None
        if status != "differs":
            return entry.result(status)
        return entry.result(
            status,
            f"id '{entry.outcome.id}' was recorded before with other content, which stays; give "
            "each event its own id, or if this is the ticket's, leave it out with --column id=, "
            "or to mend a mistake give --replace",
        )


def outcome_from(fields: dict[str, Any], config: Config) -> OutcomeRecord:
    """`at` is a datetime, or a date for that day's end. Raises InvalidRequest."""
    given = {name: value for name, value in fields.items() if value is not None}
    if isinstance(given.get("at"), date):
        given["at"] = given["at"].isoformat()
    try:
        outcome = OutcomeRecord.model_validate(given)
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("task_id",):
            raise InvalidRequest(
                f"'{given['task_id']:.60}' is not a task's id; if it is a key, give it as `key`"
            ) from None
        raise InvalidRequest(describe(error, OutcomeRecord)) from None
    # So that rows compare equal however their times were written.
    return outcome.in_utc(config.timezone)


def _clashes(matched: list[_Matched]) -> dict[_Matched, str]:
    """The rows of which the first or the last would win, only for being so."""
    claims: dict[tuple[UUID, str, str], dict[_Matched, object]] = defaultdict(dict)
    for entry in matched:
        for subject, fix, claim in _claims(entry.outcome):
            claims[entry.task_id, subject, fix][entry] = claim
    clashes = {}
    for (_, subject, fix), by_row in claims.items():
        if len(set(by_row.values())) > 1:
            problem = f"{lines_named([row.line for row in by_row])} give one task {subject}; {fix}"
            clashes.update(dict.fromkeys(by_row, problem))
    return clashes


def _claims(outcome: OutcomeRecord) -> Iterator[tuple[str, str, object]]:
    if outcome.id is not None:
        fix = "give each event its own id, or if it is the ticket's, leave it out with --column id="
        yield f"different records under id '{outcome.id}'", fix, _content(outcome)
    elif outcome.replace:
        yield f"different records to replace the one of {outcome.at}", "keep one", _content(outcome)
    if outcome.redo_of is not None:
        yield "different tasks as `redo_of`", "keep one", outcome.redo_of
    if outcome.at is None:
        fix = "say when each held in a column `at`, or keep only the last"
        if outcome.event is not None:
            yield "different events with no time", fix, outcome.event
        if outcome.value_usd is not None:
            yield "different values with no time", fix, outcome.value_usd
        if outcome.label is not None:
            yield f"different labels for '{outcome.step}' with no time", fix, _label(outcome)


def _content(outcome: OutcomeRecord) -> tuple[object, ...]:
    fields = outcome.model_dump(exclude={"task_id", "key", "tenant", "id", "label"})
    return (*fields.values(), _label(outcome))


def _label(outcome: OutcomeRecord) -> str:
    return json.dumps(outcome.label, sort_keys=True)
