"""An outside task beside Tierline's own: outcomes, reports, retention and joined traces."""

import threading
from datetime import date
from decimal import Decimal
from uuid import uuid4

import pytest

from tests.ingest.conftest import TIERS
from tests.ingest.spans import Trace, calls_of, send, task_of
from tests.support.books import api_tier, ask
from tests.support.model_server import PRICE
from tierline.base.errors import Conflict
from tierline.server.upkeep import do_runners_chores
from tierline.tasks import control as task_control
from tierline.tasks import reading as tasks
from tierline.tasks.monitor import PostgresMonitor

CALL_USD = Decimal("0.0028")
PROMPT = {"gen_ai.input.messages": "my secret"}


def stored_spans(books, trace):
    return books.sql("SELECT * FROM tierline.spans WHERE trace_id = %s AND NOT is_own", trace.id)


def test_a_late_key_renames_the_task_and_posts_nothing(books):
    trace = Trace()
    root = trace.span(attributes={"tierline.task.key": 4711})
    send(books, [trace.chat(root, said=PROMPT)])
    task_id = task_of(books, trace.id)["task_id"]
    send(books, [root])
    assert task_of(books, "4711")["task_id"] == task_id
    assert books.value("SELECT count(*) FROM finance.charges WHERE task_id = %s", task_id) == 1
    assert "secret" not in str(
        stored_spans(books, trace) + books.sql("TABLE tierline.outside_traces")
    )


def test_outcomes_and_redos_follow_a_trace_into_its_task(books):
    labels = {"tierline.task.key": "merged", "tierline.tenant": "moved"}
    first, second, redo = Trace(**labels), Trace(), Trace(**{"tierline.task.key": "redo"})
    root = second.span(ms=(2000, 3000), attributes=labels)
    send(books, [first.chat(), second.chat(root, (2000, 3000)), redo.chat(ms=(9000, 9500))])
    ghost = task_of(books, second.id)["task_id"]
    books.outcome(key=second.id, event="corrected", human_minutes=2)
    books.outcome(key="redo", event="resolved", redo_of=second.id)
    send(books, [root])
    task = task_of(books, "merged")
    assert (task["outcome"], task["reworked"]) == ("resolved", True)
    assert task["cost_usd"] == 1 + 2 * CALL_USD
    assert task_of(books, "redo")["redo_of"] == task["task_id"]
    assert not books.sql("SELECT 1 FROM finance.tasks WHERE task_id = %s", ghost)
    [line] = books.sql("SELECT * FROM finance.cost_per_resolved_task WHERE tenant = 'moved'")
    assert (line["tasks"], line["cost_per_resolved_usd"]) == (1, 1 + 3 * CALL_USD)
    assert {span["task_id"] for span in stored_spans(books, second)} == {task["task_id"]}


def test_it_can_be_read_and_reported_but_not_run(books):
    trace = Trace()
    send(books, [trace.chat(), trace.tool(ms=(1000, 1200))])
    task_id = task_of(books, trace.id)["task_id"]
    task = tasks.read_task(books.database, task_id)
    assert [(step["name"], step["tier"]) for step in task["steps"]] == [
        ("chat", "frontier"),
        ("look_up", None),
    ]
    assert tasks.list_tasks(books.database, tasks.TaskFilter(key=trace.id))[0]["id"] == task_id
    with pytest.raises(Conflict, match="ran outside Tierline"):
        task_control.cancel_task(books.database, task_id)
    with pytest.raises(Conflict, match="ran outside Tierline"):
        task_control.retry_task(
            books.database, books.project.catalog, task_id, task_control.RetryOptions(fresh=True)
        )
    assert books.leases.claim() is None
    for command in ("policy history", "report --review", "report --of savings"):
        assert books.cli(*command.split()).exit_code == 0


def test_it_feeds_no_speeds_or_limits(books):
    trace = Trace()
    now_ms = books.value("SELECT extract(epoch FROM now() - '2026-03-02 10:00Z')::bigint * 1000")
    send(books, [trace.chat(ms=(now_ms - 2000, now_ms), model="llama-3.3-70b-versatile")])
    monitor = PostgresMonitor(books.database, books.config, uuid4())
    assert "gpu" not in monitor.measurements()
    assert not monitor.usual_steps("desk")
    assert books.value("""SELECT tierline.admit('gpu', '{"requests_per_minute": 1}')""") is None


def test_spans_under_our_own_join_that_task_for_free(books):
    trace = Trace()
    submitter = trace.span()
    traceparent = f"00-{trace.id}-{submitter['spanId']}-01"
    task_id = books.run(ask("draft"), traceparent=traceparent, key="ours")
    cost_usd = books.task(task_id)["cost_usd"]
    call_id = books.value("SELECT span_id FROM tierline.attempts WHERE task_id = %s", task_id)
    server = trace.span(call_id, kind=2)
    inner = trace.chat(server)
    for span in (inner, submitter, server, trace.chat(spanId=call_id)):
        send(books, [span])
    assert not books.sql("SELECT 1 FROM finance.tasks WHERE key = %s", trace.id)
    assert books.task(task_id)["cost_usd"] == cost_usd
    assert {span["span_id"]: span["task_id"] for span in stored_spans(books, trace)} == {
        inner["spanId"]: task_id,
        server["spanId"]: task_id,
        submitter["spanId"]: None,
    }
    send(books, [trace.chat(submitter, said={"tierline.task.key": "ours"})])
    assert task_of(books, "ours (outside)")["cost_usd"] == CALL_USD


def test_new_prices_machines_retention_and_erasing(new_books):
    books = new_books
    hook = {"url": "http://hook.invalid/", "secret_env": "UNUSED"}
    books.configure(traces={"prompts": True}, webhooks={"desk": hook})
    trace = Trace()
    agent = trace.agent(tokens=(1000, 100))
    send(books, [trace.chat(agent, model="our-own", said=PROMPT)])
    assert stored_spans(books, trace)[0]["content"] == PROMPT
    assert not books.sql("TABLE tierline.deliveries")

    books.configure(tiers=TIERS | {"own": api_tier("our-own", PRICE)}, retention={"spans": "1d"})
    send(books, trace.spans[1:])
    [line] = books.sql("SELECT * FROM finance.spend")
    assert (line["calls"], line["unpriced_charges"], line["cost_usd"]) == (1, 0, CALL_USD)

    books.sql("SELECT tierline.erase_task(id, false) FROM tierline.tasks")
    send(books, [trace.span(agent, attributes=PROMPT)])
    assert [span["content"] for span in stored_spans(books, trace)] == [None, None]
    books.sql("DELETE FROM tierline.runners")
    do_runners_chores(books.database, books.config, threading.Event())
    send(books, trace.spans)
    assert not stored_spans(books, trace)
    assert [call["cost_usd"] for call in calls_of(books, trace.id)] == [CALL_USD]

    # A share of a machine that has been posted moves with its call.
    trace = Trace()
    root = trace.span(attributes={"tierline.tenant": "acme"})
    model = TIERS["gpu"]["model"]
    send(books, [trace.chat(root, model=model), trace.chat(root, model=model)])
    for spans in ([], [root]):
        send(books, spans)
        books.database.call("post_machine_day", machine="gpu", day=date(2026, 3, 2))
    owed = books.sql(
        "SELECT tenant, sum(cost_usd) FROM finance.charges WHERE machine = 'gpu' "
        "GROUP BY 1 HAVING sum(cost_usd) <> 0"
    )
    assert owed == [{"tenant": "acme", "sum": Decimal("0.001")}]
