"""The latency figures on calls whose times are fixed."""

import json
import math
import random

import pytest

from tests.support.books import Books, api_tier, ask
from tests.support.model_server import PRICE
from tierline import ConfigError, workflow
from tierline.base.json_output import to_json
from tierline.cli.tasks.view import print_task
from tierline.ledger.bookkeeping import fold_changes
from tierline.tasks.reading import read_task

RULES = [{"when": {"step": "near"}, "route": ["local"]}, {"route": ["frontier"]}]


@pytest.fixture(scope="module")
def books(shared_servers, tmp_path_factory):
    tiers = {"local": api_tier("small", PRICE), "frontier": api_tier("big", PRICE, region="us")}
    folder = tmp_path_factory.mktemp("books")
    with Books(shared_servers, folder, RULES, tiers=tiers, runner={"region": "eu"}) as books:
        yield books


def far(name="far", inference_ms=2000, network_ms=300, **timing):
    timing |= {"inference_ms": inference_ms, "network_ms": network_ms, "hops": 1}
    return ask(name, timing=timing)


def run(books, *steps, queued_ms=0, controller_ms=0, waited_ms=0, **options):
    """A task whose calls followed one another, with just this much time between them."""
    task_id = books.run(*steps, **options)
    books.sql(
        """
        WITH calls AS (
            SELECT id, queue_ms + network_ms + inference_ms AS ms,
                   sum(queue_ms + network_ms + inference_ms) OVER (ORDER BY started_at) AS end_ms
            FROM tierline.attempts WHERE task_id = %s),
        task AS (
            UPDATE tierline.tasks SET queued_ms = %s, waited_ms = %s, outcome = outcome,
                submitted_at = finished_at - (%s + (SELECT sum(ms) FROM calls)) * interval '1 ms'
            WHERE id = %s RETURNING submitted_at)
        UPDATE tierline.attempts a SET started_at = submitted_at + (end_ms - ms) * interval '1 ms'
        FROM calls, task WHERE a.id = calls.id
        """,
        *(task_id, queued_ms, waited_ms, queued_ms + waited_ms + controller_ms, task_id),
    )
    books.sql("DELETE FROM tierline.spans WHERE task_id = %s", task_id)
    return task_id


def shown(books, task_id, capsys):
    print_task(json.loads(to_json(read_task(books.database, task_id))))
    return capsys.readouterr().out


def breaches(books, task_id):
    rows = books.sql("SELECT * FROM finance.latency_breaches WHERE task_id = %s", task_id)
    assert books.value(
        "SELECT breached FROM finance.task_latency WHERE task_id = %s", task_id
    ) == bool(rows)
    return {row["budget"]: (row["part"], row["step"], row["hop_number"]) for row in rows}


def test_eight_slow_rounds_behind_a_network(books):
    run(books, *[far()] * 8, tenant="eight")
    report = books.report("--latency", "--tenant", "eight")
    figures = [report["total"][n] for n in ("inference_ms", "network_ms", "hops", "total_ms")]
    assert figures == [16_000, 2400, 8, 18_400]
    assert report["findings"] == [
        "scripted: inference dominates, with 87% of the time. Half as many trips would save 1.20 s "
        "a task, and a model twice as fast 8.00 s: a faster model would help more."
    ]


def test_five_rounds_with_four_hops(books, capsys):
    near = ask("near", timing={"inference_ms": 1000})
    task = run(books, near, *[far(inference_ms=1000)] * 4, tenant="five")
    [row] = books.sql("SELECT * FROM finance.task_latency WHERE task_id = %s", task)
    parts = ("inference_ms", "network_ms", "hops", "total_ms", "controller_ms")
    assert [row[name] for name in parts] == [5000, 1200, 4, 6200, 0]
    lines = [line.rstrip() for line in shown(books, task, capsys).splitlines()]
    assert lines[-6:-1] == [
        "near (local)    ██████                                    1.00 s",
        "far (frontier)        ░░███████                           1.30 s  hop 1 eu > us: 300 ms",
        "far (frontier)                 ░░██████                   1.30 s  hop 2 eu > us: 300 ms",
        "far (frontier)                         ░░███████          1.30 s  hop 3 eu > us: 300 ms",
        "far (frontier)                                  ░░██████  1.30 s  hop 4 eu > us: 300 ms",
    ]


def test_chatty_steps_call_for_fewer_trips_and_a_backlog_for_runners(books):
    run(books, *[far(inference_ms=40)] * 3, tenant="chatty")
    run(books, far(), queued_ms=9000, waited_ms=86_400_000, tenant="backlog")
    rows = {row["tenant"]: row for row in books.report("--latency", "--by", "tenant")["rows"]}
    assert (rows["chatty"]["dominant_part"], rows["chatty"]["helps_more"]) == (
        "network",
        "fewer trips",
    )
    assert (rows["backlog"]["dominant_part"], rows["backlog"]["p50_ms"]) == ("queue", 11_300)
    assert "Add runners" in books.cli("report", "--latency", "--tenant", "backlog").stdout


def test_a_calls_rates_leave_out_queue_network_and_cached_tokens(books):
    timing = {"queue_ms": 100, "network_ms": 300, "inference_ms": 2500, "first_token_ms": 900}
    step = ask("rates", (1200, 101), cached=200, timing=timing | {"hops": 1, "bytes_sent": 5000})
    task = run(books, step)
    [call] = books.sql("SELECT * FROM finance.call_latency WHERE task_id = %s", task)
    rates = {"prefill_tokens_per_s": 2000, "decode_tokens_per_s": 50}
    expected = rates | {"between_tokens_ms": 20, "cache_hit_rate": 1 / 6, "bytes_sent": 5000}
    assert {name: call[name] for name in expected} == pytest.approx(expected)
    [row] = books.report("--latency", "--by", "hop", "--step", "rates")["calls"]
    expected = rates | {"hop": "eu > us", "first_token_p50_ms": 900, "hop_p99_ms": 300}
    assert {name: row[name] for name in expected} == expected


def test_percentiles_come_from_the_merged_distribution(books):
    """A quiet slow day and a busy quick one: the mean of their p95s is far from the true one."""
    rng, lengths_ms = random.Random(0), []
    for day, count, usual_ms in (("2026-03-01", 8, 5000), ("2026-03-02", 192, 100)):
        day_ms = [rng.lognormvariate(math.log(usual_ms), 0.5) for _ in range(count)]
        steps = [far("mixed", ms, 0) for ms in day_ms]
        books.run(*steps, at=f"{day}T12:00Z", tenant="mixed")
        lengths_ms += day_ms
        fold_changes(books.database)
    for flags in ([], ["--tenant", "mixed"]):
        [row] = books.report("--latency", "--by", "step", "--month", "2026-03", *flags)["calls"]
        for percent in (50, 95, 99):
            true_ms = sorted(lengths_ms)[2 * percent - 1]
            assert row[f"p{percent}_ms"] == pytest.approx(true_ms, rel=0.04)


def test_a_breach_names_the_hop_and_the_part_at_fault(books, capsys):
    """The budget is 6 s in all, 1 s to a first token, 1.2 s of network, 3 hops, 500 ms for one."""

    def hurried(*steps, **times):
        return run(books, *steps, workflow="hurried", **times)

    quick = far("quick", 100, 100)
    assert breaches(books, hurried(quick, waited_ms=86_400_000)) == {}
    assert breaches(books, hurried(quick, far("long", 7000))) == {"total": ("inference", "long", 2)}
    assert breaches(books, hurried(quick, queued_ms=7000)) == {"total": ("queue", None, None)}
    assert breaches(books, hurried(quick, controller_ms=7000)) == {
        "total": ("controller", None, None)
    }
    queued = far("queued", 3000, 100, queue_ms=900, first_token_ms=1100)
    assert breaches(books, hurried(quick, queued)) == {"first_token": ("queue", "queued", 2)}
    task = hurried(quick, far("distant", 100, 1000), quick, far("extra", 100, 100))
    assert breaches(books, task) == {
        "network": ("network", "distant", 2),
        "hop": ("network", "distant", 2),
        "hops": ("network", "extra", 4),
    }
    assert (
        "breach    one hop took 1.00 s, over 500 ms; at fault: hop 2 (distant, frontier), "
        "with 1.00 s of network"
    ) in shown(books, task, capsys)
    assert (
        books.value(
            "SELECT count(*) FROM tierline.events WHERE task_id = %s AND type = 'breach'", task
        )
        == 3
    )

    for _ in range(14):
        hurried(quick)
    report = books.report("--latency", "--workflow", "hurried")
    assert [report["total"][n] for n in ("attainment", "target", "target_met")] == [
        0.75,
        0.9,
        False,
    ]
    assert len(report["breaches"]) == 7
    assert "90%, MISSED" in books.cli("report", "--latency", "--workflow", "hurried").stdout
    in_csv = books.cli("report", "--latency", "--by", "tier", "--format", "csv").stdout
    assert in_csv.startswith("tier,calls,p50_ms")


def test_a_long_wait_does_not_flatten_the_waterfall(books, capsys):
    task = books.run(far("before", 1000, 0), {"approve": "before"})
    books.sql("UPDATE tierline.steps SET started_at = started_at + '1s' WHERE kind = 'human'")
    books.sql("UPDATE tierline.steps SET finished_at = started_at + '2 days' WHERE kind = 'human'")
    books.sql(
        "SELECT tierline.add_span(t, 'queue', now() + '2 days 1s') FROM tierline.tasks t "
        "WHERE id = %s",
        task,
    )
    printed = shown(books, task, capsys)
    assert "█" * 30 in printed
    assert "a wait, not to scale" in printed


@pytest.mark.parametrize("budget", [{"target": 95}, {"first": "1s"}, {"hop": "soon"}])
def test_a_wrong_budget_is_refused(budget):
    with pytest.raises(ConfigError, match="latency_budget"):
        workflow(latency_budget=budget)(lambda run, job: None)


def test_a_wrong_request_says_what_to_change(books):
    assert "did you mean 'hop'" in books.cli("report", "--latency", "--by", "hops").stderr
    assert "give one" in books.cli("report", "--latency", "--review").stderr
    assert "No finished task" in books.cli("report", "--latency", "--tenant", "none").stdout
