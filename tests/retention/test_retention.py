import json
import random
import re
import threading
from unittest.mock import Mock

import pytest
import yaml
from fastapi.testclient import TestClient
from pydantic import BaseModel, ValidationError, field_validator

from tests.support import manual
from tests.support.books import _Engine, ask
from tests.support.cluster import eventually
from tierline import Client, Conflict, NotFound, Run, StepError, TaskFailed, tool, workflow
from tierline.config.model import Retention
from tierline.ledger.bookkeeping import fold_changes
from tierline.retention import expiry
from tierline.retention import expiry as retention
from tierline.server.app import create_app
from tierline.steps.step import LeaseLost
from tierline.tasks import deliveries
from tierline.tasks.submissions import Submission, submit, submit_message
from tierline.wire.model import EngineError, ModelAnswer, Usage
from tierline_workers.runner.upkeep import keep_books

MARK = "Zebediah"
RULES = [{"route": ["cheap", "frontier"], "repairs": 1}]
EVERYWHERE = {
    *("tasks.input", "tasks.output", "tasks.error", "tasks.traceback"),
    *("steps.request", "steps.result", "steps.error"),
    *("attempts.answer", "attempts.problem", "attempts.reason"),
    *("events.details", "signals.value", "signals.rejection", "outcome_records.label"),
    *("deliveries.content", "spans.content"),
    *("refused_messages.message", "refused_messages.reason"),
}


class Note(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def _is_calm(cls, text):
        if "!" in text:
            raise ValueError(f"{text} shouts")
        return text


@tool(cost_usd="0.001", retries=0)
def echo(text: str, fails: bool) -> str:
    if fails:
        raise ValueError(text)
    return text


@workflow()
def talk(run: Run, given: dict):
    text = given["text"]
    if given.get("only_asks"):
        return run.ask("draft", text)
    draft = run.ask("draft", text, system=text)
    run.call(echo, text, False)
    for failing in (lambda: run.call(echo, text, True), lambda: run.ask("note", text, output=Note)):
        with pytest.raises(StepError):
            failing()
    run.wait("note", output=Note)
    run.human("approve", draft)
    if given.get("fails"):
        raise KeyError(text)
    run.resolve(value_usd=2)
    return text


@pytest.fixture
def during_call():
    return []


@pytest.fixture
def talks(open_books, monkeypatch, during_call):
    """Books whose cheap tier refuses and whose frontier tier repeats, both quoting the prompt."""

    def call(engine, request, *, attempt_id, timeout_s):
        text = next(m["content"] for m in request.messages if m["role"] == "user")
        if engine._name == "cheap":
            raise EngineError("bad_request", f"cannot read {text}")
        while during_call:
            during_call.pop()()
        usage = Usage(input_tokens=10, output_tokens=5)
        return ModelAnswer(text=json.dumps({"text": f"{text}!"}), usage=usage)

    monkeypatch.setattr(_Engine, "call", call)
    hook = {"url": "http://hook.invalid/", "secret_env": "HOOK_SECRET"}
    return open_books(rules=RULES, workflows=[__name__], webhooks={"desk": hook})


@pytest.fixture
def client(talks, monkeypatch):
    """The real client and routes, with no socket between them. Commands get it too."""
    app = create_app(talks.project, talks.database, Mock(), "key")

    def connect(self):
        self.url, self._patience_s = "http://testserver", 0
        self._http = TestClient(app, headers={"Authorization": "Bearer key"})

    monkeypatch.setattr(Client, "__init__", connect)
    return Client()


def start(books, text=MARK, tenant="acme", key=None, **given):
    submission = Submission(workflow="talk", input={"text": text, **given}, tenant=tenant, key=key)
    return str(submit(books.database, books.project, submission).id)


def add_span(books, task_id, text):
    books.sql(
        "INSERT INTO tierline.spans VALUES (gen_random_uuid(), 'a', NULL, %s, 'chat', 'CLIENT', "
        "'OK', now(), now(), %s, %s)",
        task_id,
        json.dumps({"kept": 1}),
        json.dumps({"gen_ai.input.messages": text}),
    )


def plant(books, client, text=MARK, tenant="acme"):
    """A completed and a failed task, with `text` sent in by every way that there is."""
    ids = [start(books, text, tenant, "ticket-4711"), start(books, text, tenant, fails=True)]
    for task_id in ids:
        client.task(task_id).signal("note", {"text": f"{text}!"})
        client.task(task_id).signal("note", {"text": text})
        add_span(books, task_id, text)
    books.run_queued()
    for task_id in ids:
        client.task(task_id).signal("approve", f"Dear {text}", human_minutes=2)
    books.run_queued()
    for task_id in ids:
        books.outcome(task_id, event="corrected", step="draft", label=text, human_minutes=3)
    awkward = [float("nan"), "\x00 \ud800 \U0001f600 \\u0000"]
    refused = {"workflow": text, "input": awkward, "key": "ticket-4711", "tenant": tenant}
    assert not submit_message(books.database, books.project, refused)
    assert [client.task(id).get()["state"] for id in ids] == ["completed", "failed"]
    return ids


def found(books, text=MARK):
    """Every column of every table, and of the planner's statistics, that holds `text`."""
    tables = books.sql(
        "SELECT schemaname || '.' || tablename AS name FROM pg_tables "
        "WHERE schemaname NOT IN ('pg_catalog', 'information_schema')"
    )
    searches = [
        f"SELECT '{name.removeprefix('tierline.')}.' || c.key AS place "
        f"FROM {name} t, jsonb_each_text(to_jsonb(t)) c WHERE strpos(c.value, '{text}') > 0"
        for name in (table["name"] for table in tables)
    ]
    searches.append(f"SELECT 'pg_stats' FROM pg_stats s WHERE strpos(s::text, '{text}') > 0")
    return {row["place"] for row in books.sql(" UNION ".join(searches))}


def age(books, length):
    books.sql("UPDATE tierline.tasks SET finished_at = finished_at - %s::interval", length)
    books.sql("UPDATE tierline.refused_messages SET refused_at = refused_at - %s::interval", length)
    books.sql("UPDATE tierline.spans SET ended_at = ended_at - %s::interval", length)


def figures(books):
    books.sql("SET jit = off")
    query = "SELECT table_name FROM information_schema.tables WHERE table_schema = 'finance'"
    # The forecast moves with the clock.
    rows = "SELECT to_jsonb(r) - 'forecast_usd' AS row FROM finance.{} r ORDER BY 1"
    return {r["table_name"]: books.sql(rows.format(r["table_name"])) for r in books.sql(query)}


def examples(section, language):
    return manual.blocks("operators/data", language, section)


def queued(books):
    return books.sql("SELECT type, content FROM tierline.deliveries ORDER BY type")


def test_a_queued_delivery_loses_each_text_when_its_task_does(talks, client):
    talks.configure(retention={"content": "1h", "output": "3h"})
    plant(talks, client)
    with_nul = json.dumps({"output": f"{MARK} \x00", "error": None})
    talks.sql("UPDATE tierline.deliveries SET content = %s WHERE type = 'completed'", with_nul)
    age(talks, "2 hours")
    retention.expire(talks.database)
    completed, failed, *questions = (row["content"] for row in queued(talks))
    assert completed == json.loads(with_nul)
    assert (failed["error"], failed["withheld"]) == (
        "KeyError",
        "the text of the error has expired",
    )
    assert questions == [{"withheld": "the task's content has expired"}] * 2
    age(talks, "2 hours")
    retention.expire(talks.database)
    assert queued(talks)[0]["content"] == {"withheld": "the task's output has expired"}


def test_an_output_that_goes_at_the_end_is_kept_for_a_webhooks_first_try_only(talks):
    talks.configure(retention={"content": "task_end"})
    start(talks, only_asks=True)
    talks.run_queued()
    [first] = deliveries.claim_deliveries(talks.database, "desk", 9, 25)
    assert MARK in first["content"]["output"]
    deliveries.postpone_delivery(talks.database, first["id"], "it answered 503", 0)
    assert found(talks) == set()
    [second] = deliveries.claim_deliveries(talks.database, "desk", 9, 25)
    assert second["content"] == {"withheld": "the task's output has expired"}


def test_erasing_a_tenant_leaves_no_trace_and_spares_the_others(talks, client):
    plant(talks, client)
    plant(talks, client, "Octavia", "other")
    talks.sql("ANALYZE " + ", ".join(f"tierline.{table}" for table in expiry.TABLES))
    assert found(talks) == EVERYWHERE
    erasure = client._send("DELETE", "/v1/tenants/acme/content").json()
    counts = {"tasks": 2, "cancelled": 0, "refused_messages": 1, "imported_examples": 0}
    assert erasure == counts | {"unfinished": []}
    assert found(talks) == set()
    assert found(talks, "Octavia") == EVERYWHERE
    assert talks.value("SELECT count(*) FROM tierline.spans WHERE attributes ? 'kept'") == 4
    assert talks.cli("erase", "--tenant", "acme").stdout == "Nothing erased.\n"


def test_each_part_expires_on_its_own_schedule(talks, client):
    talks.configure(**yaml.safe_load(examples("Limit how long text is kept", "yaml")[0]))
    done, _ = plant(talks, client)
    add_span(talks, None, MARK)
    waiting = start(talks, "Octavia")
    talks.run_queued()

    def expire_after(length):
        age(talks, length)
        return +retention.expire(talks.database)

    assert expire_after("59 minutes") == {}
    assert expire_after("2 minutes") == {"output": 2}
    assert found(talks) == EVERYWHERE - {"tasks.output"}
    with pytest.raises(Conflict, match=r"output is gone \(expired on .*retention.output"):
        client.task(done).result()
    assert expire_after("30 days") == {"content": 2, "strays": 2}
    assert found(talks) == set()
    talks.configure(webhooks={})
    assert expire_after("60 days") == {"spans": 2, "strays": 5}
    assert found(talks) == set()
    spans = talks.sql("SELECT DISTINCT task_id::text FROM tierline.spans")
    assert spans == [{"task_id": waiting}]
    assert client.task(waiting).get()["input"] == {"text": "Octavia"}


def test_task_end_keeps_nothing_past_it_but_the_output_if_asked(talks, client):
    talks.configure(**yaml.safe_load(examples("Limit how long text is kept", "yaml")[1]))
    done, failed = plant(talks, client)
    client.task(failed).signal("note", {"text": f"Late {MARK}"})
    add_span(talks, done, MARK)
    add_span(talks, None, MARK)
    assert found(talks) == {"tasks.output", "deliveries.content"}
    assert client.task(done).result() == MARK
    sent = "SELECT content ->> 'output' FROM tierline.deliveries WHERE type = 'completed'"
    assert talks.value(sent) == MARK
    assert [row["type"] for row in queued(talks) if MARK in str(row)] == ["completed"]
    client.task(done).erase()
    assert talks.value(sent) is None
    assert client.task(done).get()["content_gone"]["why"] == "expired"


@pytest.mark.parametrize("how", ["erase", "task_end"])
def test_an_answer_that_comes_after_the_end_is_charged_and_not_kept(
    talks, client, during_call, how
):
    if how == "task_end":
        talks.configure(retention={"content": how, "spans": how})
    task = client.task(start(talks, only_asks=True))
    during_call.append(task.cancel if how == "task_end" else lambda: task.erase(cancel=True))
    with pytest.raises(LeaseLost):
        talks.run_queued()
    assert found(talks) == set()
    assert talks.value("SELECT output_tokens FROM finance.charges") == 5
    assert talks.value("SELECT count(*) FROM tierline.spans") == (0 if how == "task_end" else 4)


def test_no_finance_figure_changes(talks, client):
    talks.configure(budgets=[{"per": "month", "usd": 100}])
    done, _ = plant(talks, client)
    plant(talks, client, tenant="other")
    talks.outcome(start(talks, only_asks=True), redo_of=done)
    talks.run_queued()
    age(talks, "1 second")

    def rebuilt():
        for zone in ("Asia/Tokyo", "UTC"):
            talks.configure(timezone=zone)
            fold_changes(talks.database)
        return figures(talks)

    before = rebuilt()
    assert all(before[name] for name in ("spend", "rework", "savings", "margin", "budgets"))
    assert talks.cli("erase", "--tenant", "acme", "--yes").exit_code == 0
    talks.configure(retention={"content": "1s", "spans": "1s"}, webhooks={})
    assert talks.cli("retention", "run").exit_code == 0
    assert found(talks) == set()
    assert figures(talks) == before
    assert rebuilt() == before


def test_every_reader_says_that_the_content_is_gone(talks, client):
    done, failed = plant(talks, client)
    for task_id in (done, failed):
        exec(
            examples("Erase a task or a tenant", "python")[0],
            {"client": client, "task_id": task_id},
        )
    with pytest.raises(Conflict, match=r"completed, but its output is gone \(erased on 2"):
        client.task(done).result()
    with pytest.raises(TaskFailed, match=r"failed: KeyError \(its text is gone: erased"):
        client.task(failed).result()
    for fresh in (False, True):
        with pytest.raises(Conflict, match="was erased, so it cannot run again"):
            client.task(failed).retry(fresh=fresh)
    question = talks.value("SELECT id::text FROM tierline.steps WHERE kind = 'human'")
    with pytest.raises(Conflict):
        client.approve(question)
    errors = [step["error"] for step in client.task(done).get()["steps"] if step["error"]]
    assert errors == ["ToolError", "AnswerRejected"]
    assert {"type": "failed", "error": "KeyError"}.items() <= next(
        event.items() for event in client.task(failed).events() if event["type"] == "failed"
    )

    shown = talks.cli("show", done).stdout
    assert re.search(r"^content +gone \(erased on .*\noutput +gone \(erased on", shown, re.M)
    assert "null" not in shown
    assert "timed out" not in shown
    explained = talks.cli("policy", "explain", "--task", done).stdout
    assert "cheap, for rule 1: every other step -> failed (bad_request)" in explained
    assert "frontier, for cheap could not serve -> accepted" in explained
    assert "frontier, for repair 1 of 1 -> rejected" in explained
    assert "Note: the task's content is gone (erased on" in explained

    assert start(talks, key="ticket-4711") == done
    assert found(talks) == set()


def test_a_retry_brings_a_new_output_that_expires_in_its_turn(talks, client):
    talks.configure(retention={"output": "1h", "spans": "1h"})
    task = client.task(start(talks, only_asks=True))
    task.cancel()
    for _ in range(2):
        age(talks, "2 hours")
        assert +retention.expire(talks.database) == {"output": 1, "spans": 1}
        if task.get()["state"] == "cancelled":
            task.retry()
            talks.run_queued()
            assert MARK in task.result()


def test_the_command_asks_and_leaves_unfinished_tasks(talks, client):
    plant(talks, client)
    start(talks, "Octavia", "other", "ticket-4711")
    waiting = start(talks)
    talks.run_queued()
    for flags, message in {
        (): "say what to erase",
        ("--task", waiting, "--tenant", "acme"): "say what to erase",
        ("--key", "", "--tenant", "acme", "--yes"): "is empty",
        ("--task", "nonsense"): "there is no task 'nonsense'",
        ("--key", "ticket-1"): "no task with key 'ticket-1'",
        ("--key", "ticket-4711"): "several tenants have the key 'ticket-4711'; add --tenant",
        ("--tenant", "acne"): "tenant 'acne' has no task",
        ("--task", waiting, "--yes"): "has not ended",
        ("--tenant", "acme", "--cancel"): "3 tasks (cancelling 1) and 1 refused message of tenant",
    }.items():
        refused = talks.cli("erase", *flags)
        assert (refused.exit_code, message in refused.stderr) == (1, True), refused.stderr
    with pytest.raises(Conflict, match="has not ended"):
        client.task(waiting).erase()
    with pytest.raises(NotFound):
        client._send("DELETE", "/v1/tenants/a%00/content")
    assert found(talks) == EVERYWHERE

    by_key, by_tenant = manual.commands(*examples("Erase a task or a tenant", "sh"))
    assert talks.cli(*by_key).stdout == "Erased the content of 1 task and 1 refused message.\n"
    partly = talks.cli("erase", "--tenant", "acme", "--yes")
    assert (partly.exit_code, partly.stdout) == (1, "Erased the content of 1 task.\n")
    assert partly.stderr.endswith(f"with --cancel:\n  {waiting}\n")
    assert talks.cli(*by_tenant).stdout == "Erased the content of 1 task (cancelling 1).\n"
    assert found(talks) == set()
    assert "tasks.input" in found(talks, "Octavia")


def test_space_is_reused_and_compacting_gives_it_back(books):
    books.configure(retention={"content": "1h"})
    run, compact = manual.commands(*examples("Free disk space", "sh"))
    noise = random.Random(0)

    def size_mb():
        query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        return float(books.value(query)) / 1e6

    def fill():
        for _ in range(5):
            books.run(ask("draft", padding=noise.randbytes(200_000).hex()))
        age(books, "2 hours")

    empty_mb = size_mb()
    fill()
    round_mb = size_mb() - empty_mb
    assert round_mb > 4
    for _ in range(3):
        # One task that stays, at the end of the files, so that they cannot just be cut short.
        books.run(ask("draft", padding=noise.randbytes(4000).hex()))
        assert "kept for 1h; expired for" in books.cli(*run).stdout
        fill()
    books.run(ask("draft", padding=noise.randbytes(4000).hex()))
    books.cli(*run)
    reused_mb = size_mb() - empty_mb
    assert 0.9 * round_mb < reused_mb < 1.2 * round_mb
    books.cli(*compact)
    assert size_mb() - empty_mb < 0.2 * round_mb


def test_compacting_gives_up_on_a_table_in_use(books, monkeypatch):
    monkeypatch.setattr(expiry, "_LOCK_PATIENCE", "10ms")
    with books._connection.transaction():
        books.sql("SELECT FROM tierline.steps")
        refused = books.cli("retention", "run", "--compact")
    assert "cannot compact tierline.steps (it stayed in use" in refused.stderr


def test_runners_expire_in_batches_that_read_no_history(books):
    books.configure(retention={"content": "1h"})
    first = books.run(ask("draft"))
    books.sql(
        """
        INSERT INTO tierline.tasks
        SELECT (jsonb_populate_record(t, jsonb_build_object('id', gen_random_uuid(),
                'finished_at', now() - interval '1 day', 'output_gone_at', now(),
                'content_gone_at', CASE WHEN n > 150 THEN now() END))).*
        FROM tierline.tasks t, generate_series(1, 1500) n
        """
    )
    books.sql("TRUNCATE tierline.changes; ANALYZE tierline.tasks")
    read = (
        "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'tasks'"
    )
    with books._connection.transaction():
        read_before = books.value(read)
        assert books.value("SELECT tierline.expire_tasks('content', 10)") == 10
        assert books.value(read) - read_before < 100

    until = threading.Event()
    others = set(threading.enumerate())
    keep_books(books.database, Mock(), books.config, until)
    try:
        query = "SELECT id FROM tierline.tasks WHERE content_gone_at IS NULL LIMIT 2"
        eventually(lambda: books.sql(query) == [{"id": first}])
    finally:
        until.set()
        for thread in set(threading.enumerate()) - others:
            thread.join()


@pytest.mark.parametrize("written", [30, "30", "never", "1mo", "-1d", None, "99999999d"])
def test_a_schedule_needs_a_unit(written):
    with pytest.raises(ValidationError, match=r"is not a (time to keep it for|length of time)"):
        Retention(content=written)
