"""Text on a task's event feed. The scripted server stops at each `|` until the test lets it go."""

import json
import threading
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import pytest

from tests.support import model_server
from tests.support.cluster import eventually
from tests.support.model_server import Answer, last_text
from tierline.wire.sse import sse_data

FLOWS = Path(__file__).parents[1] / "support" / "feed_flows.py"
RULES = [
    {
        "when": {"step": "judged"},
        "route": ["cheap", "strong"],
        "judge": {"tier": "strong", "criteria": "It is kind."},
    },
    {"when": {"step": "sure"}, "route": ["cheap", "strong"], "min_confidence": 0.9},
    {"route": ["cheap", "strong"]},
]


@pytest.fixture(scope="module")
def cluster(start_cluster):
    files = {"feed_flows.py": FLOWS}
    return start_cluster(RULES, files, workflows=["feed_flows"], runner={"lease": "4s"})


@pytest.fixture(autouse=True)
def go_on(server, monkeypatch):
    """Call it to let one stopped stream go on. The server repeats its prompt by default."""
    turns = threading.Semaphore(0)

    def deltas(answer):
        for number, piece in enumerate(answer.text.split("|")):
            if number:
                turns.acquire(timeout=60)
            yield {"content": piece}

    monkeypatch.setattr(model_server, "_deltas", deltas)
    server.respond = last_text
    yield turns.release
    turns.release(100)


def until(events, kind):
    taken = []
    for event in events:
        taken.append(event)
        if event["type"] == kind:
            return taken
    raise AssertionError(f"no {kind} in {taken}")


def texts(events):
    """By step, as the manual has a reader keep them."""
    drafts = {}
    for event in events:
        if event["type"] == "text":
            before = "" if event["replace"] else drafts[event["attempt_id"]][1]
            drafts[event["attempt_id"]] = (event["step"], before + event["text"])
        elif event["type"] == "withdrawn":
            drafts.pop(event["attempt_id"], None)
    return sorted(drafts.values())


def withdrawals(events):
    return [(event["tier"], event["why"]) for event in events if event["type"] == "withdrawn"]


def opened(cluster, handle, after_id=0):
    headers = {"Last-Event-ID": str(after_id)}
    return cluster.http.stream("GET", f"/v1/tasks/{handle.id}/events?drafts=true", headers=headers)


def parsed(response):
    return map(json.loads, sse_data(response.iter_bytes()))


def drafts_in(cluster):
    return cluster.redis.keys("tierline:draft:*")


def drafts_beside_a_wanted_one(cluster, server):
    """Once a later call's draft has been written, earlier calls have had their turn."""
    respond = server.respond
    server.respond = lambda request: "Wanted|." if last_text(request) == "W" else respond(request)
    until(cluster.client.submit("write", {"text": "W"}).events(drafts=True), "text")
    return [text for key in drafts_in(cluster) if (text := cluster.redis.get(key)) != b"Wanted"]


def test_unchecked_text_is_neither_shown_nor_written_unless_a_reader_asks(cluster, server, go_on):
    server.respond = lambda request: "So rude|." if request["model"] == "cheap" else "Kind."
    handle = cluster.client.submit("write", {"text": "Hi"})
    feed = handle.events()
    events = until(feed, "attempt_started")
    eventually(lambda: server.requests)
    assert drafts_beside_a_wanted_one(cluster, server) == []
    assert texts(until(handle.events(drafts=True), "text")) == [("reply", "So rude")]
    go_on(2)
    events += feed
    assert [event["text"] for event in events if event["type"] == "text"] == ["Kind."]
    assert "rude" not in str(events)


def test_text_comes_during_the_call_and_reaches_no_file_of_redis(cluster, go_on):
    handle = cluster.client.submit("write", {"text": "Quokka ☕ |to go, |please."})
    feed = handle.events(drafts=True)
    events = until(feed, "text")
    assert texts(events) == [("reply", "Quokka ☕ ")]
    [key] = drafts_in(cluster)
    assert cluster.redis.ttl(key) > 0
    go_on()
    events += until(feed, "text")
    assert (events[-1]["text"], events[-1]["replace"]) == ("to go, ", False)
    go_on()
    events += feed
    assert texts(events) == [("reply", handle.result())]
    kinds = [event["type"] for event in events[2:]]
    assert kinds == ["attempt_started", "text", "text", "text", "attempt_finished", "completed"]
    eventually(lambda: not drafts_in(cluster))
    folder = Path(cluster.redis.config_get("dir")["dir"])
    on_disk = b"".join(file.read_bytes() for file in folder.rglob("*.aof"))
    assert b"tierline.wake" in on_disk and b"Quokka" not in on_disk


@pytest.mark.parametrize(
    ("job", "first", "why"),
    [
        ({}, Answer("So rude|."), "rejected"),
        ({"is_choice": True}, Answer("perhaps|."), "rejected"),
        ({"step": "sure"}, Answer("Um|.", logprob=-3), "rejected"),
        ({}, Answer("Well|, ", is_cut=True), "failed"),
    ],
    ids=["check", "schema", "confidence", "fault"],
)
def test_a_draft_that_is_not_accepted_is_withdrawn(cluster, server, go_on, job, first, why):
    answers = iter([first])
    server.respond = lambda request: next(answers, "yes")
    step = job.get("step", "reply")
    feed = cluster.client.submit("write", job | {"text": "Well?"}).events(drafts=True)
    events = until(feed, "text")
    assert texts(events) == [(step, first.text.partition("|")[0])]
    go_on()
    events += feed
    assert withdrawals(events) == [("cheap", why)]
    assert texts(events) == [(step, "yes")]


@pytest.mark.parametrize("accepts", [True, False])
def test_a_judge_is_not_shown_and_may_withdraw_a_whole_draft(cluster, server, go_on, accepts):
    def respond(request):
        if "response_format" in request:
            return '{"reason": "Hm.", |' + f'"accept": {json.dumps(accepts)}}}'
        return f"From {request['model']}."

    server.respond = respond
    feed = cluster.client.submit("write", {"text": "Hi", "step": "judged"}).events(drafts=True)
    events = until(feed, "attempt_finished")
    assert texts(events) == [("judged", "From cheap.")]
    events += until(feed, "attempt_started")
    assert drafts_beside_a_wanted_one(cluster, server) == []
    go_on(2)
    events += feed
    assert "Hm." not in str(events)
    assert withdrawals(events) == ([] if accepts else [("cheap", "rejected")])
    assert texts(events) == [("judged", "From cheap." if accepts else "From strong.")]


def test_branches_stream_side_by_side(cluster, go_on):
    handle = cluster.client.submit("write_each", ["a|A", "b|B", "c|C"])
    feed = handle.events(drafts=True)
    events = list(chain.from_iterable(until(feed, "text") for _ in range(3)))
    assert [text for _, text in texts(events)] == ["a", "b", "c"]
    go_on(3)
    assert texts([*events, *feed]) == [
        (f"each[{n}]/part", t) for n, t in enumerate(handle.result())
    ]


def test_a_reader_ends_with_the_accepted_text_wherever_it_resumes(cluster, server, go_on):
    server.respond = lambda request: "rude|!" if request["model"] == "cheap" else "Ki\0|n|d 🙂"
    handle = cluster.client.submit("write", {"text": "Hi"})
    feed = handle.events(drafts=True)
    events = until(feed, "text")
    go_on()
    events += until(feed, "withdrawn") + until(feed, "text")
    with opened(cluster, handle, events[-1]["id"]) as response:
        resumed = parsed(response)
        again = until(resumed, "text")
        assert texts(events + again) == [("reply", "Ki\0")]
        go_on(2)
        assert texts([*events, *again, *resumed]) == [("reply", handle.result())]
    events += feed
    for cut in range(1, len(events)):
        with opened(cluster, handle, events[cut - 1]["id"]) as response:
            assert texts([*events[:cut], *parsed(response)]) == [("reply", handle.result())]


def test_a_draft_that_redis_lost_is_finished_from_the_stored_answer(cluster, go_on):
    feed = cluster.client.submit("write", {"text": "One, |two, |three."}).events(drafts=True)
    events = until(feed, "text")
    cluster.redis.delete(*drafts_in(cluster))
    go_on(2)
    assert texts([*events, *feed]) == [("reply", "One, two, three.")]


@pytest.mark.parametrize("how", ["http", "command", "cancel"])
def test_erasing_or_cancelling_takes_a_draft_out_of_redis(cluster, go_on, how):
    handle = cluster.client.submit("write", {"text": "Secret |and |more."})
    feed = handle.events(drafts=True)
    events = until(feed, "text")
    [key] = drafts_in(cluster)
    if how == "cancel":
        handle.cancel()
        eventually(lambda: not cluster.redis.exists(key), timeout_s=5)
    elif how == "http":
        handle.erase(cancel=True)
    else:
        assert cluster.cli("erase", "--task", handle.id, "--cancel", "--yes").returncode == 0
    assert cluster.redis.exists(key.replace(b":draft:", b":no-draft:"))
    assert not cluster.redis.exists(key)
    events += feed
    assert (texts(events), withdrawals(events)) == ([], [("cheap", "cancelled")])
    go_on(2)
    cluster.assert_books_balance()
    kept = [("reply", "Secret and more.")] if how == "cancel" else []
    assert texts(handle.events(drafts=True)) == kept


def test_a_part_is_withdrawn_if_the_rest_is_gone(cluster, go_on):
    handle = cluster.client.submit("write", {"text": "Half |and half."})
    events = until(handle.events(drafts=True), "text")
    go_on()
    handle.wait(60)
    handle.erase()
    with opened(cluster, handle, events[-1]["id"]) as response:
        events += parsed(response)
    assert (texts(events), withdrawals(events)) == ([], [("cheap", "gone")])


def test_more_feeds_than_the_api_has_threads(cluster, go_on):
    handle = cluster.client.submit("write", {"text": "For |all."})
    with ExitStack() as streams:
        feeds = [parsed(streams.enter_context(opened(cluster, handle))) for _ in range(80)]
        begun = [until(feed, "text") for feed in feeds]
        assert handle.get()["state"] == "running"
        go_on()
        for events, feed in zip(begun, feeds, strict=True):
            assert texts([*events, *feed]) == [("reply", "For all.")]


def test_a_long_history_is_given_whole(cluster):
    handle = cluster.client.submit("write", {"text": "Hi"})
    handle.wait(60)
    cluster.sql("SELECT tierline.add_event(%s, 'filler') FROM generate_series(1, 1200)", handle.id)
    assert [event["type"] for event in handle.events(drafts=True)].count("filler") == 1200


def test_the_command_line_prints_text_that_cannot_drive_the_terminal(cluster, server):
    server.respond = lambda request: "rude" if request["model"] == "cheap" else "Kind\x1b[2J\nwords"
    shown = cluster.cli(
        "show", cluster.client.submit("write", {"text": "Hi"}).id, "--drafts"
    ).stdout
    assert "why=rejected" in shown
    assert "reply: Kind\ufffd[2J\n                           words\n" in shown


def test_a_killed_runners_draft_is_withdrawn(cluster, server):
    answers = iter(["Never |finished."])
    server.respond = lambda request: next(answers, "Again.")
    feed = cluster.client.submit("write", {"text": "Hi"}).events(drafts=True)
    events = until(feed, "text")
    cluster.restart_runner()
    events += feed
    assert (texts(events), withdrawals(events)) == ([("reply", "Again.")], [("cheap", "lost")])
