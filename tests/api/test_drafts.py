"""The writer of drafts against Redis, and the feed's rarer turns."""

import socket
from datetime import UTC, datetime
from types import SimpleNamespace
from uuid import uuid4

import pytest
from pydantic import BaseModel

from tests.support.cluster import eventually
from tierline.api.feed import Feed
from tierline.config.model import Retention
from tierline.db.broker import Broker
from tierline.steps.acceptance import read_ruling
from tierline.tasks.drafts import MOST_BYTES, bar_drafts, read_drafts
from tierline.tasks.events import StoredEvent
from tierline.wire.model import ModelAnswer
from tierline.workflows.output import output_type
from tierline_workers.celery.drafts import DraftWriter


@pytest.fixture
def redis(shared_servers):
    return Broker(shared_servers.broker_url).redis


def writer_for(redis, **retention):
    return DraftWriter(redis, SimpleNamespace(retention=Retention(**retention)))


def draft(redis, attempt_id):
    return read_drafts(redis, [{attempt_id: 0}])[0][attempt_id]


def flush(writer, redis):
    """Whatever was written before has been dealt with once this marker shows."""
    marker = uuid4().hex
    writer.write(marker, "x")
    eventually(lambda: draft(redis, marker))
    writer.finish(marker)


def test_a_draft_is_bounded_and_goes_when_it_is_finished(redis):
    writer = writer_for(redis)
    for text in ("Start", "x" * MOST_BYTES, "end"):
        writer.write("long", text)
        draft(redis, "long")
        flush(writer, redis)
    assert draft(redis, "long") == "Start"
    writer.finish("long")
    flush(writer, redis)
    assert draft(redis, "long") == ""


def test_a_draft_is_in_redis_only_while_it_is_asked_for_and_not_barred(redis):
    writer = writer_for(redis)
    bar_drafts(redis, {"barred": 5})
    draft(redis, "barred")
    for attempt_id in ("unasked", "barred"):
        writer.write(attempt_id, "One, ")
    flush(writer, redis)
    assert not redis.exists("tierline:draft:unasked", "tierline:draft:barred")
    writer.write("unasked", "two")
    eventually(lambda: draft(redis, "unasked") == "One, two")
    redis.delete("tierline:draft-wish:unasked")
    flush(writer, redis)
    assert not redis.exists("tierline:draft:unasked")


@pytest.mark.parametrize(
    ("config", "to_the_silent", "to_one_who_asks"),
    [({}, False, True), ({"drafts": True}, True, True), ({"drafts": False}, False, False)],
)
def test_who_is_shown_drafts(config, to_the_silent, to_one_who_asks):
    shown = [Retention(**config).shows_drafts(asked) for asked in (None, True, False)]
    assert shown == [to_the_silent, to_one_who_asks, False]


def test_nothing_is_sent_when_drafts_are_off(redis):
    draft(redis, "off")
    writer_for(redis, drafts=False).write("off", "text")
    other = writer_for(redis)
    flush(other, redis)
    flush(other, redis)
    assert draft(redis, "off") == ""


def test_writing_goes_on_while_redis_hangs_and_after_it_fails(caplog):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        writer = writer_for(Broker(f"redis://127.0.0.1:{mute.getsockname()[1]}").redis)
        writer.write("a", "first")
        connection, _ = mute.accept()
        with connection:
            writer.write("a", "second")
            writer.finish("a")
            assert "cannot write drafts" not in caplog.text
    eventually(lambda: "cannot write drafts" in caplog.text)


def told(history, *, shows_drafts=True):
    """The text and withdrawals that a reader gets of one attempt's history."""
    feed, events = Feed(0, shows_drafts=shows_drafts), []
    for number, (kind, details, text) in enumerate(history, start=1):
        names = {"attempt_id": "a", "step": "reply", "tier": "cheap"}
        stored = StoredEvent(number, kind, datetime.now(UTC), names | details, text)
        events += feed.take_event(stored)
        events += feed.take_pieces({"a": " Dra"} if kind == "attempt_started" else {})
    return [e.get("why") or (e["text"], e["replace"]) for e in events if {"text", "why"} & set(e)]


def ended(state, text=None, kind="attempt_finished"):
    return (kind, {"state": state}, text)


BEGUN, CLAIMED = ("attempt_started", {}, None), ("started", {}, None)
PART = (" Dra", True)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([BEGUN, ended("accepted", "Draft")], [PART, ("Draft", True)]),
        ([BEGUN, ended("accepted", "")], [PART, ("", True)]),
        ([BEGUN, ended("accepted")], [PART, "gone"]),
        ([BEGUN, CLAIMED, ended("lost"), ended("accepted", " Draft")], [PART, "lost"]),
        ([BEGUN, ended("lost"), ended("accepted", "Late")], [PART, "lost", ("Late", True)]),
        (
            [BEGUN, ended("judging", " Draft"), CLAIMED, ended("accepted", None, "attempt_judged")],
            [PART, ("ft", False)],
        ),
        ([("attempt_started", {"purpose": "audit"}, None), ended("accepted", "Audit")], []),
        ([("attempt_started", {"role": "judge"}, None), ended("rejected")], []),
    ],
    ids=["mended", "emptied", "gone", "replaced", "late", "judged later", "audit", "judge"],
)
def test_what_a_reader_is_told(history, expected):
    assert told(history) == expected


def test_with_drafts_off_a_reader_gets_only_accepted_text():
    judging = [BEGUN, ended("judging", "Draft")]
    assert told(judging, shows_drafts=False) == []
    judged = [*judging, ended("accepted", "Draft", "attempt_judged")]
    assert told(judged, shows_drafts=False) == [("Draft", True)]


class Closed(BaseModel, extra="forbid"):
    pass


@pytest.mark.parametrize(
    "problem",
    [
        output_type(Closed).verdict_on('{"Quokka": 1}', None).problem,
        output_type(str).verdict_on("Quokka", int).problem,
        read_ruling(
            ModelAnswer(text='{"accept": false, "reason": "A\\nQuokka"}'), SimpleNamespace(tier="t")
        ).problem,
    ],
    ids=["schema", "check", "judge"],
)
def test_no_event_quotes_a_rejected_answer_or_a_judge(problem):
    assert "Quokka" in problem
    details = dict.fromkeys(("problem", "reason", "error"), f"cheap was rejected: {problem}")
    stored = StoredEvent(1, "step_failed", datetime.now(UTC), details, None)
    [event] = Feed(0, shows_drafts=False).take_event(stored)
    assert "Quokka" not in str(event)
    assert event["error"].startswith(f"cheap was rejected: {problem[:15]}")
