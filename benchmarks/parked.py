"""Parks 10,000 tasks in `run.wait`, and measures what that costs the runner and other tasks.

    python -m benchmarks.parked [--parked N]

Two like clusters run side by side, and tasks are parked in one. Ordinary tasks (one step on an
instant scripted model) then run on each in turn, so that the machine's drift falls on both alike.
Both first run as many tasks as there are runner threads, at once, so that thread and connection
pools are full before anything is counted.
"""

import argparse
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.rounds import in_turns, ratios, with_range
from tests.support.cluster import Cluster, eventually, throwaway_servers
from tests.support.model_server import ModelServer

RUNNER_THREADS = 32
WORKFLOWS = """
from tierline import Run, workflow


@workflow
def park(run: Run, job: dict) -> str:
    return run.wait("reply", output=str, timeout="7d")


@workflow
def ordinary(run: Run, job: dict) -> str:
    return run.ask("reply", "Hello", max_output_tokens=20)
"""


def submit_many(cluster, workflow, count):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda _: cluster.client.submit(workflow, {}), range(count)))


def count_in(cluster, state):
    return cluster.value("SELECT count(*) FROM tierline.tasks WHERE state = %s", state)


def fill_pools(cluster, server):
    all_threads = threading.Barrier(RUNNER_THREADS)
    server.reset(lambda request: f"Number {all_threads.wait(60)}.")
    for handle in submit_many(cluster, "ordinary", RUNNER_THREADS):
        handle.result(90)
    server.reset()


def describe_runner(cluster):
    runner = psutil.Process(cluster.processes["runner"].pid)
    return f"{runner.num_threads()} threads, {runner.memory_info().rss / 2**20:.0f} MiB"


def span_s(cluster, handles):
    """From the first submit to the last end, by the database's clock, so polling adds nothing."""
    for handle in reversed(handles):
        handle.result(120)
    span = cluster.value(
        "SELECT max(finished_at) - min(submitted_at) FROM tierline.tasks "
        "WHERE id = ANY(%s::uuid[])",
        [handle.id for handle in handles],
    )
    return span.total_seconds()


def latency_ms(cluster, count):
    spans_s = [span_s(cluster, [cluster.client.submit("ordinary", {})]) for _ in range(count)]
    return statistics.median(spans_s) * 1000


def tasks_per_s(cluster, count):
    return count / span_s(cluster, submit_many(cluster, "ordinary", count))


def compare(label, measure, count, empty, full, rounds):
    none, parked = in_turns(rounds, lambda: measure(empty, count), lambda: measure(full, count))
    print(
        f"{label}: none parked {with_range(none, 1)}, parked {with_range(parked, 1)}, "
        f"ratio {with_range(ratios(parked, none))}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parked", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--burst", type=int, default=200, help="tasks in a round of throughput")
    arguments = parser.parse_args()
    with ExitStack() as running:
        scratch = Path(running.enter_context(tempfile.TemporaryDirectory()))
        servers = running.enter_context(throwaway_servers(scratch / "state"))
        server = running.enter_context(ModelServer())

        def start(name):
            (scratch / name).mkdir()
            config = {
                "workflows": ["flows"],
                "tiers": {"scripted": server.tier()},
                "runner": {"threads": RUNNER_THREADS},
            }
            rules, files = [{"route": ["scripted"]}], {"flows.py": WORKFLOWS}
            cluster = running.enter_context(Cluster(servers, scratch / name, config, rules, files))
            fill_pools(cluster, server)
            return cluster

        empty, full = start("empty"), start("full")
        print(f"runner with none parked: {describe_runner(full)}", flush=True)
        started_s = time.perf_counter()
        parked = submit_many(full, "park", arguments.parked)

        def are_all_parked():
            time.sleep(0.5)
            return count_in(full, "waiting") == arguments.parked

        eventually(are_all_parked, timeout_s=60 + arguments.parked / 20)
        print(f"parked {arguments.parked:,} tasks in {time.perf_counter() - started_s:.0f} s")
        print(f"runner with them parked: {describe_runner(full)}")
        print(f"ordinary tasks, as the median and range of {arguments.rounds} rounds:", flush=True)
        compare("ms for one alone", latency_ms, 20, empty, full, arguments.rounds)
        compare("tasks a second", tasks_per_s, arguments.burst, empty, full, arguments.rounds)
        print(f"runners at the end: none parked {describe_runner(empty)}", end="; ")
        print(f"parked {describe_runner(full)}")

        assert count_in(full, "waiting") == arguments.parked
        parked[0].signal("reply", "Still here.")
        assert parked[0].result(60) == "Still here."


if __name__ == "__main__":
    main()
