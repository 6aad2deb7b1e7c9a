import io
import json
from datetime import UTC, date, datetime
from itertools import permutations
from pathlib import Path
from uuid import uuid4

import openpyxl
import pytest

from tests.support import manual
from tierline.tasks.submissions import Submission, submit


class Desk:
    """A tenant of its own, with tasks T-1, T-2 and T-3."""

    def __init__(self, database, project, tierline):
        self._database, self._tierline = database, tierline
        self.tenant = uuid4().hex
        self.ids = {}
        for key in ("T-1", "T-2", "T-3"):
            task = Submission(workflow="triage", input="Hi", key=key, tenant=self.tenant)
            self.ids[key] = str(submit(database, project, task).id)

    def backdate(self):
        sql = "UPDATE tierline.tasks SET submitted_at = '2026-01-01' WHERE tenant = :tenant"
        self._database.rows(sql, tenant=self.tenant)

    def load(self, file, *flags, name="in.csv"):
        flags = ("--tenant", self.tenant, *flags)
        return self._tierline("outcomes", "import", *flags, file=file, name=name)

    def statuses(self, file, *flags):
        return [
            row["status"] for row in json.loads(self.load(file, "--json", *flags).stdout)["rows"]
        ]

    def outcomes(self):
        sql = "SELECT outcome FROM tierline.tasks WHERE tenant = :tenant ORDER BY key"
        return [row["outcome"] for row in self._database.rows(sql, tenant=self.tenant)]

    def records(self, columns):
        rows = self._database.rows(
            f"SELECT {columns} FROM tierline.outcome_records r "
            "JOIN tierline.tasks t ON t.id = r.task_id WHERE tenant = :tenant ORDER BY key, at",
            tenant=self.tenant,
        )
        return [tuple(row.values()) for row in rows]


@pytest.fixture
def new_desk(database, project, tierline):
    return lambda: Desk(database, project, tierline)


@pytest.fixture
def desk(new_desk):
    return new_desk()


CLEAN = """key,event,at,human_minutes,value_usd
T-1,resolved,2026-03-02T16:05:00Z,,1200.5
T-2,corrected,2026-03-13,7.5,
"""


def test_a_row_dated_before_its_task_is_pointed_out(desk):
    now = datetime.now(UTC).isoformat()
    done = desk.load(f"key,event,at\nT-1,resolved,{now}\nT-2,reopened,2020-03-13\n")
    assert done.stdout == "2 recorded.\n"
    assert "dated before their task was submitted (line 3)" in done.stderr


def test_the_same_data_saved_another_way_changes_nothing(desk):
    first = desk.load(CLEAN)
    assert (first.exit_code, first.stdout) == (0, "2 recorded.\n")

    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Key", "Event", "At", "Human minutes", "Value (USD)"])
    book.active.append(["T-2", "Corrected", date(2026, 3, 13), 7.5])
    book.active.append(["T-1", "Resolved", datetime(2026, 3, 2, 17, 5), None, 1200.5])
    book.save(saved)
    others = {
        "in.csv": CLEAN,
        "in.xlsx": saved.getvalue(),
        "de.csv": (
            "März\r\n\r\nKEY;EVENT;AT;HUMAN_MINUTES;VALUE_USD\r\n"
            "T-1;RESOLVED;02.03.2026 17:05;;1.200,50 $\r\nT-2;corrected;13.03.2026;7,50;\r\n"
        ).encode("cp1252"),
        "in.jsonl": json.dumps(
            {"task_id": desk.ids["T-1"], "event": "resolved", "at": 1772467500, "value_usd": 1200.5}
        )
        + '\n{"key": "T-2", "event": "corrected", "at": "13 Mar 2026", "human_minutes": "7.5"}',
    }
    for name, file in others.items():
        assert desk.load(file, name=name).stdout == "0 recorded, 2 already there.\n", name
    assert desk.records("event, at, human_minutes, r.value_usd") == [
        ("resolved", datetime(2026, 3, 2, 16, 5, tzinfo=UTC), None, 1200.5),
        ("corrected", datetime(2026, 3, 13, 22, 59, 59, 999999, UTC), 7.5, None),
    ]


def test_bad_rows_and_unknown_tasks_are_named_and_lose_no_other(desk):
    rows = ["T-9,resolved,,", "T-1,Solved,,", "T-1,,01/02/2026,1", "T-1,,,-1", ",resolved,,"]
    result = desk.load("\n".join(["key,event,at,human_minutes", *rows, "T-3,resolved,,"]))
    assert result.exit_code == 1
    assert result.stdout.startswith("1 recorded, 1 for unknown tasks, 4 refused.")
    says = [
        "no task with key 'T-9'",
        "--event 'Solved=EVENT'",
        "--dates",
        "human_minutes",
        "name the",
    ]
    for line, (said, words) in enumerate(zip(result.stderr.splitlines(), says, strict=True), 2):
        assert said.startswith(f"in.csv:{line}: ")
        assert words in said
    assert desk.outcomes() == ["pending", "pending", "resolved"]


def test_the_example_in_the_docs(desk, tierline):
    desk.backdate()
    file, command, printed = manual.blocks("finance/month-end", under="Import outcomes")
    Path("desk.csv").write_text(file)
    result = tierline(*manual.commands(command)[0], "--tenant", desk.tenant)
    assert result.output == printed
    assert desk.outcomes() == ["resolved", "unresolved", "pending"]


@pytest.mark.parametrize(
    ("header", "rows", "outcome", "recorded"),
    [
        ("event,at", ["reopened,2026-03-02", "resolved,2026-03-03"], "resolved", 2),
        ("event,at", ["reopened,", "resolved,", "unresolved,2026-03-03"], "unresolved", 1),
        ("value_usd", ["1", "2"], "pending", 0),
        ("step,label", ["a,yes", "a,no", "b,no"], "pending", 1),
        ("id,event,at", ["7,reopened,2026-03-02", "7,resolved,2026-03-03"], "pending", 0),
        ("event,human_minutes", ["resolved,1", "resolved,2"], "resolved", 2),
    ],
)
def test_the_order_of_rows_plays_no_part(new_desk, header, rows, outcome, recorded):
    for order in permutations(rows):
        desk = new_desk()
        statuses = desk.statuses(f"key,{header}\n" + "".join(f"T-1,{row}\n" for row in order))
        assert sorted(statuses) == ["recorded"] * recorded + ["refused"] * (len(rows) - recorded)
        assert desk.outcomes()[0] == outcome


def test_rows_clash_however_they_name_their_task(desk):
    result = desk.load(f"task_id,key,event\n{desk.ids['T-1']},,resolved\n,T-1,reopened\n")
    assert "lines 2, 3 give one task different events with no time; say when" in result.stderr


def test_an_id_that_comes_back_with_other_content_is_listed(desk):
    desk.load("id,key,event,at\n7,T-1,resolved,2026-03-02\n")
    later = "id,key,event,at\n7,T-1,reopened,2026-03-03\n"
    result = desk.load(later)
    assert (result.exit_code, desk.outcomes()[0]) == (1, "resolved")
    assert "in.csv:2: id '7' was recorded before with other content" in result.stderr
    assert desk.statuses(later, "--column", "id=") == ["recorded"]
    assert desk.outcomes()[0] == "unresolved"


def test_equal_rows_of_minutes_count_once_and_that_is_said(desk):
    result = desk.load("key,human_minutes\nT-1,5\nT-1,5.0\n")
    assert "Equal rows count once, and so do their minutes (lines 2, 3)" in result.stderr
    assert desk.records("human_minutes") == [(5,)]


@pytest.mark.parametrize("order", [1, -1])
def test_a_mended_file_replaces_its_rows_and_adds_its_new_ones(desk, order):
    def file(*rows):
        return "key,at,human_minutes\n" + "\n".join(rows[::order])

    desk.load(file("T-1,2026-03-02 09:30,60", "T-2,2026-03-02 09:30,60"))
    mended = file("T-1,2026-03-02 09:30,6", "T-1,2026-03-02,2", "T-2,2026-03-04 09:30,6")
    assert desk.statuses(mended, "--replace")[::order] == ["recorded", "recorded", "refused"]
    assert desk.records("human_minutes") == [(6,), (2,), (60,)]


def test_a_dry_run_records_nothing(desk):
    assert desk.statuses(CLEAN + "T-9,resolved,,,\n", "--dry-run") == ["sound", "sound", "unknown"]
    assert desk.records("event") == []


@pytest.mark.parametrize(
    ("file", "flags", "says"),
    [
        ("ticket,event\n1,resolved\n", [], "no column 'key' or 'task_id' among ticket, event"),
        ("key,status\n1,resolved\n", [], "--column event=HEADER"),
        (CLEAN, ["--event", "Solved=resolve"], "did you mean 'resolved'?"),
        (CLEAN, ["--event", "Solved"], "write it as Solved=resolved"),
    ],
)
def test_a_wrong_header_or_flag_stops_the_file(desk, file, flags, says):
    result = desk.load(file, *flags)
    assert (result.exit_code, desk.records("event")) == (1, [])
    assert says in result.stderr


def test_one_outcome_from_flags_is_the_same_record_as_a_row(desk, tierline):
    flags = ("--event", "corrected", "--at", "13 Mar 2026", "--human-minutes", "7.5")
    added = tierline("outcomes", "add", desk.ids["T-2"], *flags, "--json")
    assert json.loads(added.stdout) == {"task_id": desk.ids["T-2"], "status": "recorded"}
    again = tierline("outcomes", "add", "--key", "T-2", "--tenant", desk.tenant, *flags)
    assert "has this already" in again.stdout
    assert desk.statuses(CLEAN) == ["recorded", "repeat"]


def test_a_redo_is_marked_from_a_file_or_a_flag(desk, tierline):
    assert desk.statuses("key,redo of\nT-2,T-1\n") == ["recorded"]
    again = tierline("outcomes", "add", desk.ids["T-2"], "--redo-of", "T-1", "--json")
    assert json.loads(again.stdout)["status"] == "repeat"


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--event", "resolved"], "give its id, or --key"),
        (["T-1", "--event", "resolved"], "'T-1' is not a task's id"),
        (["--key", "none", "--event", "resolved"], "there is no task with key 'none'"),
        (["--key", "T-1", "--at", "01/02/2026"], "or 2026-01-02; write the one you mean"),
    ],
)
def test_a_wrong_flag_is_one_line(tierline, flags, says):
    result = tierline("outcomes", "add", *flags)
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert says in result.stderr


def test_rows_that_share_a_line_are_still_compared(desk):
    events = [("T-1", "resolved"), ("T-1", "unresolved"), ("T-2", "resolved")]
    file = json.dumps([{"key": key, "event": event} for key, event in events])
    done = desk.load(file, name="in.json")
    assert "give one task different events with no time" in done.stderr
    assert desk.outcomes() == ["pending", "resolved", "pending"]
