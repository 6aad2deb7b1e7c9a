"""How often a canary is rolled back wrongly, and how soon rightly, on seeded synthetic traffic.

    python -m benchmarks.canary [--runs N]
    python -m benchmarks.canary --database [--tasks N]

The first needs no services: it feeds the product's own statistics, and looks whenever the tasks
have grown by a fifth (or by 10). The second times a submission and a look in Postgres.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.canary.streams import Arm, add, readings
from tierline_policies.canary.evidence import Evidence
from tierline_policies.canary.verdict import Tolerances, compare

NO_TOLERANCE = Tolerances(resolution=0, failure=0, rework=0, cost=0, latency=0)
FIVE_POINTS = Tolerances(resolution=0.05, failure=0.05, rework=0.05)
# The baseline fails 2% of tasks, and 10.2% more come back unresolved: 0.98 * 0.8 * 0.13.
HARMS = {
    "Every task hangs": Arm(stuck=1),
    "Failures up 20 points": Arm(failed=0.22),
    "Failures up 5 points": Arm(failed=0.07),
    "Unresolved up 20 points": Arm(unresolved=0.13 + 0.2 / 0.784),
    "Unresolved up 10 points": Arm(unresolved=0.13 + 0.1 / 0.784),
    "Unresolved up 5 points": Arm(unresolved=0.13 + 0.05 / 0.784),
    "Resolved down 30 points, left pending": Arm(pending=0.2 + 0.3 / (0.98 * 0.87)),
    "Rework up 10 points": Arm(reworked=0.15),
    "Cost tenfold": Arm(cost=10),
    "Cost doubled": Arm(cost=2),
    "Cost up 50%": Arm(cost=1.5),
    "Latency doubled": Arm(time=2),
}


def looks(seed, canary, most_tasks, share=0.1, drifts=False):
    random, evidence, tasks = np.random.default_rng(seed), Evidence(), 0
    while tasks < most_tasks:
        more = min(max(10, tasks // 5), most_tasks - tasks)
        # The share rises just as the traffic gets harder, which misleads a comparison of totals.
        now = (0.5, 2) if drifts and tasks > most_tasks / 5 else (share, 1)
        add(evidence, readings(random, more, now[0], canary, hardness=now[1]))
        tasks += more
        yield tasks, evidence


def first(verdict, stream, tolerances):
    return next((n for n, seen in stream if compare(seen, tolerances).verdict == verdict), np.inf)


def measure_verdicts(runs):
    print(f"An equal policy, {runs:,} runs of 5,000 tasks; in half, share and traffic change")
    strict = usual = 0
    for seed in range(runs):
        was_worse = is_worse = False
        for _, evidence in looks(seed, Arm(), 5000, drifts=seed % 2):
            # What passes with no tolerance passes with any.
            if compare(evidence, NO_TOLERANCE).verdict == "worse":
                was_worse = True
                is_worse |= compare(evidence, Tolerances()).verdict == "worse"
        strict, usual = strict + was_worse, usual + is_worse
    print(f"  rolled back: {usual} with the default tolerances, {strict} with none")
    print("Tasks in both arms until the verdict: median and 90th percentile")
    cases = [(name, arm, "worse", 0.1, Tolerances()) for name, arm in HARMS.items()]
    cases += [
        ("Equal, until no worse", Arm(), "no_worse", 0.1, Tolerances()),
        ("Equal, until no worse", Arm(), "no_worse", 0.5, Tolerances()),
        ("40% cheaper, until no worse by 5 points", Arm(cost=0.6), "no_worse", 0.5, FIVE_POINTS),
    ]
    seeds = range(runs, runs + max(runs // 50, 1))
    for name, arm, verdict, share, tolerances in cases:
        tasks = [first(verdict, looks(s, arm, 500_000, share), tolerances) for s in seeds]
        median, late = np.quantile(tasks, [0.5, 0.9], method="higher")
        print(f"  {name}, at {share:.0%}: {median:,.0f}, {late:,.0f}")


def measure_database(tasks):
    from tests.support.books import Books, ask
    from tests.support.cluster import throwaway_servers
    from tierline.canary.canaries import TASKS_PER_LOOK, read_canary, watch_canary

    def median_ms(work, times):
        spent = []
        for _ in range(times):
            began = time.perf_counter()
            work()
            spent.append((time.perf_counter() - began) * 1000)
        return statistics.median(spent)

    with (
        tempfile.TemporaryDirectory() as folder,
        throwaway_servers(Path(folder) / "state") as servers,
        Books(servers, Path(folder)) as books,
    ):
        print(f"A look, no canary: {median_ms(lambda: watch_canary(books.database), 300):.2f} ms")
        without, within = [], []
        # In turns, since a growing queue slows both.
        for _ in range(20):
            without.append(median_ms(lambda: books.submit(ask("a")), 30))
            books.cli("policy", "canary", "start", "all-frontier")
            within.append(median_ms(lambda: books.submit(ask("a")), 30))
            books.cli("policy", "canary", "stop")
        print(f"A submission, no canary: {statistics.median(without):.2f} ms")
        print(f"A submission, in a canary: {statistics.median(within):.2f} ms")
        books.cli("policy", "canary", "start", "all-frontier")
        books.sql("SET session_replication_role = replica")
        books.sql(_LOAD, tasks)
        books.sql("ANALYZE")
        look_ms = median_ms(lambda: watch_canary(books.database), 9)
        print(f"A look at {TASKS_PER_LOOK:,} of {tasks:,} tasks due: {look_ms:.0f} ms")
        print(f"Status: {median_ms(lambda: read_canary(books.database), 3):.0f} ms")


_LOAD = """
    WITH tasks AS (
        INSERT INTO tierline.tasks (id, tenant, feature, workflow, workflow_version, policy_version,
            request_fingerprint, state, outcome, priority, queue_rank, fence, trace_id, span_id,
            submitted_at, finished_at)
        SELECT md5(n::text)::uuid, 't', 'f', 'scripted', 1, baseline_version, '', 'completed',
               'resolved', 0, 0, 1, n, n, now() - interval '9 days', now() - interval '9 days'
        FROM generate_series(1, %s) n, tierline.canaries WHERE state = 'running' RETURNING id),
    charged AS (
        INSERT INTO tierline.charges (task_id, kind, basis, cost_usd, incurred_at, period,
                                      incurred_period)
        SELECT id, 'model', 'computed', 0.01, now(), now(), now() FROM tasks)
    INSERT INTO tierline.canary_tasks
        (task_id, canary_id, is_canary, share, is_counted, was_read, read_at)
    SELECT id, (SELECT max(id) FROM tierline.canaries),
           tierline.canary_place(1, 't', id::text) < 0.1, 0.1, true, true, now()
    FROM tasks
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--database", action="store_true")
    parser.add_argument("--tasks", type=int, default=1_000_000)
    given = parser.parse_args()
    if given.database:
        measure_database(given.tasks)
    else:
        measure_verdicts(given.runs)
