"""Replays real arrival times and token counts, to show what overflow does for p95, and its cost.

    python -m benchmarks.arrivals FOLDER

The API, Redis, a runner and Postgres are real. Both tiers are stand-ins: scripted servers with a
number of slots, whose calls last as long as their token counts imply, at example prices. Arrivals
and calls are sped up alike, and times are given on the trace's clock, so Tierline's own time is
counted as many times over. The stretch, the slots and the budget follow from the trace alone:
1,268 calls, five times as fast, which load the own tier's 29 slots fully. The API is 0.3 s away.
"""

import argparse
import csv
import heapq
import math
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil

from tests.support.cluster import Cluster, throwaway_servers
from tests.support.model_server import Answer, ModelServer, last_text
from tierline.base.terminal import print_table

TRACE = "AzureLLMInferenceTrace_conv.csv"
PREFILL_TOKENS_PER_S = 5000
DECODE_TOKENS_PER_S = 50
API_ROUND_TRIP_S = 0.3
API_SLOTS = 200
OWN_USD_PER_HOUR = 2.5
API_PRICE = {"input_usd_per_mtok": 0.5, "output_usd_per_mtok": 1.5}
MEAN_UTILISATION = 0.85
ALLOWED_QUEUE_S = 1
WINDOW_S = 20
# A full tier with nowhere to overflow refuses steps, so alone it has no `max_queue_depth`.
ROUTES = {"own": ["own_alone"], "overflow": ["own", "api"], "api": ["api"]}
WORKFLOW = """
from tierline import Run, workflow


@workflow
def chat(run: Run, call: tuple[str, str]) -> None:
    routing, prompt = call
    run.ask(routing, prompt, max_output_tokens=1000)
    run.resolve()
"""


@dataclass(frozen=True)
class Arrival:
    at_s: float
    input_tokens: int
    output_tokens: int

    @property
    def work_s(self):
        return self.input_tokens / PREFILL_TOKENS_PER_S + self.output_tokens / DECODE_TOKENS_PER_S

    @property
    def prompt(self):
        """About as large as the real one, since it is sent and stored."""
        return f"{self.input_tokens} {self.output_tokens} " + "the " * self.input_tokens


@dataclass(frozen=True)
class Sizing:
    slots: int
    max_queue_depth: int
    budget_s: float


def read_trace(path):
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    times = [datetime.fromisoformat(row["TIMESTAMP"]) for row in rows]
    return [
        Arrival(
            (at - times[0]).total_seconds(), int(row["ContextTokens"]), int(row["GeneratedTokens"])
        )
        for at, row in zip(times, rows, strict=True)
    ]


def size_for(trace):
    """Hardware for the whole trace's mean load, and a budget that 99% of its calls fit unqueued."""
    works_s = np.array([arrival.work_s for arrival in trace])
    slots = math.ceil(works_s.sum() / trace[-1].at_s / MEAN_UTILISATION)
    queued = int(ALLOWED_QUEUE_S * slots / works_s.mean())
    return Sizing(slots, slots + queued, float(np.percentile(works_s, 99)))


def busiest_stretch(trace, length_s):
    """When the stretch that brings the most work begins, and its arrivals timed from then."""
    times_s = np.array([arrival.at_s for arrival in trace])
    work_before_s = np.cumsum([0, *(arrival.work_s for arrival in trace)])
    ends = np.searchsorted(times_s, times_s + length_s)
    first = int(np.argmax(work_before_s[ends] - work_before_s[:-1]))
    start_s = trace[first].at_s
    return start_s, [replace(one, at_s=one.at_s - start_s) for one in trace[first : ends[first]]]


def with_slots(slots, speed, round_trip_s=0.0):
    """Answers for a ModelServer that serves calls first come, first served."""
    free_at_s, lock = [0.0] * slots, threading.Lock()

    def respond(request):
        input_tokens, output_tokens = map(int, last_text(request).split(maxsplit=2)[:2])
        work_s = Arrival(0, input_tokens, output_tokens).work_s / speed
        with lock:
            now_s = time.monotonic()
            start_s = max(now_s, free_at_s[0])
            heapq.heapreplace(free_at_s, start_s + work_s)
        return Answer(
            "Done.",
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            work_s=start_s - now_s + work_s,
            delay_s=round_trip_s / speed,
        )

    return respond


@contextmanager
def stack(servers, folder, sizing, speed):
    with (
        ModelServer(with_slots(sizing.slots, speed)) as own,
        ModelServer(with_slots(API_SLOTS, speed, API_ROUND_TRIP_S)) as api,
    ):
        hourly = {"usd_per_hour": OWN_USD_PER_HOUR * speed}
        tiers = {
            "own_alone": own.tier(price=hourly),
            "own": own.tier(price=hourly, max_queue_depth=sizing.max_queue_depth),
            "api": api.tier(price=API_PRICE),
        }
        config = {"workflows": ["chat"], "tiers": tiers, "runner": {"threads": API_SLOTS}}
        rules = [{"when": {"step": name}, "route": route} for name, route in ROUTES.items()]
        with Cluster(servers, folder, config, rules, {"chat.py": WORKFLOW}) as cluster:
            for routing in ROUTES:
                cluster.run("chat", (routing, Arrival(0, 1, 1).prompt), feature="warming up")
            yield cluster


def submit_on_time(cluster, routing, arrivals, speed):
    """When the replay began, and how late each task was sent. No task waits for another's end."""
    began_s = time.time()

    def submit(number, arrival):
        late_s = time.time() - began_s - arrival.at_s / speed
        call = (routing, arrival.prompt)
        cluster.client.submit("chat", call, key=f"{routing} {number}", feature=routing)
        return late_s

    with ThreadPoolExecutor(16) as submitters:
        sending = []
        for number, arrival in enumerate(arrivals):
            time.sleep(max(began_s + arrival.at_s / speed - time.time(), 0))
            sending.append(submitters.submit(submit, number, arrival))
        return began_s, [sent.result() for sent in sending]


def wait_for_ends(cluster):
    give_up_s = time.monotonic() + 60
    while cluster.value("SELECT count(*) FROM tierline.tasks WHERE finished_at IS NULL"):
        if time.monotonic() > give_up_s:
            raise SystemExit(f"tasks are left after a minute; the log:\n{cluster.log('runner')}")
        time.sleep(0.5)


def replay(cluster, routing, arrivals, speed):
    psutil.cpu_percent()
    began_s, lates_s = submit_on_time(cluster, routing, arrivals, speed)
    cpu_percent = psutil.cpu_percent()
    wait_for_ends(cluster)
    tasks = cluster.sql(
        """
        SELECT extract(epoch FROM finished_at)::float8 AS ended_s, outcome = 'resolved' AS resolved,
               EXISTS (SELECT FROM tierline.attempts WHERE task_id = t.id AND is_overflow)
                   AS overflowed
        FROM tierline.tasks t WHERE feature = %s ORDER BY split_part(key, ' ', 2)::integer
        """,
        routing,
    )
    api_usd = cluster.value(
        "SELECT coalesce(sum(cost_usd), 0) FROM finance.charges "
        "WHERE feature = %s AND tier = 'api'",
        routing,
    )
    # From when a task was due, so that a late submission counts against the result.
    due_s = np.array([arrival.at_s for arrival in arrivals])
    ends_s = np.array([task["ended_s"] - began_s for task in tasks]) * speed
    latencies_s, windows = ends_s - due_s, due_s // WINDOW_S
    resolved = sum(task["resolved"] for task in tasks)
    own_usd = 0 if routing == "api" else OWN_USD_PER_HOUR * ends_s.max() / 3600
    return {
        "resolved": resolved,
        "latencies_s": latencies_s,
        "window_p95s_s": [np.percentile(latencies_s[windows == w], 95) for w in np.unique(windows)],
        "overflowed": sum(task["overflowed"] for task in tasks) / len(tasks),
        "api_usd": api_usd,
        "usd_per_resolved": (own_usd + float(api_usd)) / resolved if resolved else math.nan,
        "lates_ms": np.array(lates_s) * 1000,
        "cpu_percent": cpu_percent,
    }


def print_results(results, budget_s):
    rows = {
        "tasks resolved": lambda r: f"{r['resolved']:,}",
        "p50": lambda r: f"{np.percentile(r['latencies_s'], 50):.1f} s",
        "p95": lambda r: f"{np.percentile(r['latencies_s'], 95):.1f} s",
        f"worst p95 of a {WINDOW_S} s window": lambda r: f"{max(r['window_p95s_s']):.1f} s",
        "windows over budget": lambda r: (
            f"{sum(p95_s > budget_s for p95_s in r['window_p95s_s'])} of {len(r['window_p95s_s'])}"
        ),
        "tasks within budget": lambda r: f"{np.mean(r['latencies_s'] <= budget_s):.1%}",
        "overflowed": lambda r: f"{r['overflowed']:.1%}",
        "cost of 1,000 resolved": lambda r: f"${r['usd_per_resolved'] * 1000:.3f}",
        "sent late, p99 (real time)": lambda r: f"{np.percentile(r['lates_ms'], 99):.0f} ms",
        "sent late, most (real time)": lambda r: f"{r['lates_ms'].max():.0f} ms",
        "this machine's CPU": lambda r: f"{r['cpu_percent']:.0f}%",
    }
    print_table(
        ["", *(f">{routing}" for routing in results)],
        [(name, *map(describe, results.values())) for name, describe in rows.items()],
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help=f"holds {TRACE}")
    parser.add_argument("--seconds", type=float, default=240, help="of the trace")
    parser.add_argument("--speed", type=float, default=5, help="times faster than it happened")
    parser.add_argument("--only", choices=list(ROUTES), help="one routing, not all three")
    options = parser.parse_args(argv)
    if not (options.folder / TRACE).is_file():
        parser.error(f"{options.folder} has no {TRACE}; get it from Azure/AzurePublicDataset")
    if not (options.seconds > 0 and options.speed > 0):
        parser.error("--seconds and --speed must be above 0")
    trace = read_trace(options.folder / TRACE)
    sizing = size_for(trace)
    start_s, arrivals = busiest_stretch(trace, options.seconds)
    load = sum(arrival.work_s for arrival in arrivals) / options.seconds / sizing.slots
    print(
        f"The {options.seconds:g} s with the most work begin {start_s:.0f} s into the trace: "
        f"{len(arrivals):,} calls, replayed {options.speed:g} times as fast "
        f"({len(arrivals) / options.seconds * options.speed:.0f} a second).\n"
        f"Stand-in tiers, with example prices, read {PREFILL_TOKENS_PER_S:,} and write "
        f"{DECODE_TOKENS_PER_S} tokens a second in each slot.\n"
        f"  own: {sizing.slots} slots, {load:.0%} loaded here, ${OWN_USD_PER_HOUR:.2f} an hour "
        f"busy or idle; it overflows at {sizing.max_queue_depth} calls in flight.\n"
        f"  api: {API_SLOTS} slots, {API_ROUND_TRIP_S} s away, "
        f"${API_PRICE['input_usd_per_mtok']:.2f} and ${API_PRICE['output_usd_per_mtok']:.2f} "
        "a million tokens in and out.\n"
        f"The budget for p95 is {sizing.budget_s:.1f} s. Seconds are the trace's.\n",
        flush=True,
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        throwaway_servers(Path(scratch, "state")) as servers,
        stack(servers, Path(scratch), sizing, options.speed) as cluster,
    ):
        results = {
            routing: replay(cluster, routing, arrivals, options.speed)
            for routing in ([options.only] if options.only else ROUTES)
        }
    print_results(results, sizing.budget_s)


if __name__ == "__main__":
    main()
