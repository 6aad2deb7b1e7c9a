"""Times a month's report over a million tasks, and what it costs to keep the figures fresh.

    python -m benchmarks.finance [--tasks N]

Two databases get a synthetic month, one with a tenth of the other's tasks. Each task has five model
steps, each with its attempt and charge, spread over 20 tenants, 5 features and 2 tiers. Rows are
loaded in bulk, and summed by the product's own fold. The same new tasks and late outcomes then go
through the real step loop into each database in turn. Reports are timed with 100 new tasks and 50
late outcomes not yet folded. Loading takes about half an hour.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from datetime import date, timedelta
from pathlib import Path

from tests.support.books import Books, ask
from tests.support.cluster import clean_environment, run_cli, throwaway_servers
from tierline.ledger.bookkeeping import fold_changes
from tierline.ledger.hardware import local_today, post_hardware

MONTH = date.today().replace(day=1)
LOAD = """
    WITH tasks AS (
        INSERT INTO tierline.tasks (
            id, key, tenant, feature, workflow, workflow_version, policy_version,
            request_fingerprint, state, outcome, reworked, value_usd, priority, queue_rank,
            submitted_at, finished_at, trace_id, span_id)
        SELECT lpad(to_hex(n), 32, '0')::uuid, 'old-' || n, 'tenant-' || n %% 20,
               'feature-' || n / 20 %% 5, 'scripted', 1, (SELECT version FROM tierline.policies),
               '', 'completed', CASE WHEN n %% 7 = 0 THEN 'unresolved' ELSE 'resolved' END,
               n %% 23 = 0, 2, 0, 0, at, at + interval '6 s', md5(n::text), left(md5(n::text), 16)
        FROM generate_series(%(first)s::integer, %(last)s) n,
             LATERAL (SELECT %(month)s + interval '28 days' * n / %(all)s AS at) times
        RETURNING *),
    calls AS MATERIALIZED (
        SELECT overlay(id::text PLACING position::text FROM 15)::uuid AS call_id, tasks.*, position,
               'step-' || position AS step, 200 + (random() * 2000)::integer AS tokens,
               CASE WHEN random() < 0.7 THEN 'cheap' ELSE 'frontier' END AS tier
        FROM tasks, generate_series(1, 5) position),
    steps AS (
        INSERT INTO tierline.steps (id, task_id, scope, position, name, path, kind, fingerprint)
        SELECT call_id, id, '', position, step, step, 'model', '' FROM calls),
    attempts AS (
        INSERT INTO tierline.attempts (
            id, task_id, step_id, runner_id, state, role, is_overflow, reason, tier, model,
            input_tokens, output_tokens, first_token_ms,
            hold_usd, held_account_ids, queue_ms, network_ms, inference_ms, tool_ms, hops,
            on_critical_path, span_id, span_name, started_at, deadline_at)
        SELECT call_id, id, call_id, id, 'accepted', 'answer', false, '', tier, tier, tokens, 50,
               41 + tokens / 9.0, 0, '{}', 1, 40,
               tokens / 3.0, 0, 1, true, '', '', submitted_at, submitted_at FROM calls),
    charges AS (
        INSERT INTO tierline.charges (
            task_id, step_id, attempt_id, tenant, feature, workflow, step, tier, provider, model,
            kind, basis, input_tokens, cached_input_tokens, output_tokens, cost_usd, incurred_at,
            period, incurred_period)
        SELECT id, call_id, call_id, tenant, feature, workflow, step, tier, tier, tier, 'model',
               'computed', tokens, 0, 50, tokens * 0.000001, submitted_at, %(month)s, %(month)s
        FROM calls
        RETURNING task_id, id)
    INSERT INTO tierline.changes SELECT * FROM charges ORDER BY task_id
"""
REPORTS = {
    "cost, as a table": [],
    "cost, JSON, by every dimension": ["--json"],
    "spend by tier, model and step": ["--by", "tier,model,step"],
    "savings": ["--of", "savings"],
    "chargeback": ["--of", "chargeback"],
    "latency": ["--latency"],
    "review by week": ["--review", "--by", "week"],
}
MONTH_IN_SQL = """
    SELECT feature, sum(cost_usd) / sum(resolved) FROM finance.cost_per_resolved_task
    WHERE day >= %s GROUP BY 1
"""


def timed_s(action):
    started_s = time.perf_counter()
    action()
    return time.perf_counter() - started_s


def load_history(books, tasks, load=LOAD, **parameters):
    """`load` inserts tasks `first` to `last` of `all`, and notes them in `changes`."""
    fold_s = 0
    for first in range(1, tasks + 1, 20_000):
        # Without triggers and foreign keys, which only the loading of synthetic rows skips.
        books.sql("SET session_replication_role = replica")
        span = {"first": first, "last": min(first + 19_999, tasks), "all": tasks, "month": MONTH}
        books._connection.execute(load, span | parameters)
        books.sql("RESET session_replication_role")
        if first == 1:
            books.sql("ANALYZE")
        fold_s += timed_s(lambda: fold_changes(books.database))
        books.sql("VACUUM tierline.changes")
    books.sql("VACUUM ANALYZE")
    books.sql("CHECKPOINT")
    charges = books.value("SELECT count(*) FROM tierline.charges")
    print(
        f"{tasks:,} tasks and {charges:,} charges, folded at {tasks / fold_s:,.0f} tasks a second"
    )


def new_work(books, rng, old_tasks):
    """About what two busy seconds bring. Checks that the figures hold it before any fold."""
    totals = "SELECT sum(tasks) AS tasks, sum(cost_usd) AS usd FROM finance.cost_per_resolved_task"
    [before] = books.sql(totals)
    last_charge = books.value("SELECT max(id) FROM tierline.charges")
    for _ in range(100):
        steps = [ask(f"step-{number}") for number in range(1, 6)]
        books.run(*steps, tenant=f"tenant-{rng.randrange(20)}")
    for _ in range(50):
        key = f"old-{rng.randint(1, old_tasks)}"
        books.outcome(key=key, event="corrected", human_minutes=3, id=rng.getrandbits(60))
    [after] = books.sql(totals)
    new_usd = books.value("SELECT sum(cost_usd) FROM tierline.charges WHERE id > %s", last_charge)
    assert (after["tasks"] - before["tasks"], after["usd"] - before["usd"]) == (100, new_usd)


def time_reports(books):
    env = clean_environment(TIERLINE_DATABASE_URL=books.database_url)
    # As an installed package has.
    env.pop("PYTHONDONTWRITEBYTECODE", None)

    def report(*flags):
        done = run_cli("report", "--month", f"{MONTH:%Y-%m}", *flags, cwd=books.folder, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def show(name, action):
        times_s = [timed_s(action) for _ in range(5)]
        print(f"  {name}: {statistics.median(times_s):.2f} s (slowest {max(times_s):.2f})")

    print("A month's report, with that new work not yet folded; the whole command, median of 5:")
    for name, flags in REPORTS.items():
        show(name, lambda flags=flags: report(*flags))
    print("The same, in a process that has already started:")
    for name, flags in REPORTS.items():
        show(name, lambda flags=flags: books.cli("report", "--month", f"{MONTH:%Y-%m}", *flags))
    show("an analyst's query on cost_per_resolved_task", lambda: books.sql(MONTH_IN_SQL, MONTH))
    ledger = "SELECT sum(cost_usd) FROM finance.charges"
    print(f"  for comparison, one sum over the ledger: {timed_s(lambda: books.sql(ledger)):.2f} s")
    assert (
        json.loads(report("--json"))["total"]["cost_usd"] == f"{books.value(ledger).normalize():f}"
    )


def time_a_machines_day(books, calls):
    """The first tasks' calls again, as though one shared GPU had served them all yesterday."""
    books.configure(machines={"gpu": {"price": {"usd_per_hour": 2}}})
    yesterday = local_today(books.database) - timedelta(days=1)
    books.sql("SELECT tierline.scale_machine('gpu', 2, %s::date)", yesterday)
    books.sql(
        """
        INSERT INTO tierline.charges (task_id, tenant, feature, workflow, step, tier, machine, kind,
                                      basis, cost_usd, busy_ms, incurred_at, busy_until)
        SELECT task_id, tenant, feature, workflow, step, tier, 'gpu', 'hardware', 'estimated',
               0.001, 2000, at, at + interval '2 s'
        FROM (SELECT *, %s::date + random() * interval '23 h' AS at FROM tierline.charges
              ORDER BY id LIMIT %s) calls
        """,
        *(yesterday, calls),
    )
    fold_changes(books.database)
    books.sql("ANALYZE tierline.charges")
    posting_s = timed_s(lambda: post_hardware(books.database, yesterday))
    folding_s = timed_s(lambda: fold_changes(books.database))
    assert books.value("SELECT sum(cost_usd) FROM finance.charges WHERE machine = 'gpu'") == 96
    print(
        f"A machine's day of {calls:,} calls: "
        f"posted in {posting_s:.1f} s, folded in {folding_s:.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tasks", type=int, default=1_000_000)
    tasks = parser.parse_args().tasks
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = stack.enter_context(throwaway_servers(root / ".tierline"))
        sizes = {}
        for size in (tasks // 10, tasks):
            (folder := root / str(size)).mkdir()
            sizes[size] = stack.enter_context(Books(servers, folder))
            load_history(sizes[size], size)
        rng, fold_ms = random.Random(0), {size: [] for size in sizes}
        for _ in range(9):
            for size, books in sizes.items():
                new_work(books, rng, size)
                fold_ms[size].append(timed_s(lambda b=books: fold_changes(b.database)) * 1000)
        small_ms, large_ms = (statistics.median(times) for times in fold_ms.values())
        print(
            f"Folding 100 new tasks and 50 late outcomes, median of 9: {large_ms:.0f} ms, and "
            f"{small_ms:.0f} ms with a tenth of the history; ratio {large_ms / small_ms:.2f}"
        )
        new_work(sizes[tasks], rng, tasks)
        time_reports(sizes[tasks])
        time_a_machines_day(sizes[tasks], tasks // 10)


if __name__ == "__main__":
    main()
