"""Steps a second, time a step and memory: Tierline beside DBOS, with and without LiteLLM.

    python -m benchmarks.engine [--rounds 5] [--tasks 400]

Five-step tasks stream from an instant loopback server, on one process with eight threads and one
Postgres with fsync on. Stacks take turns in each round, and a ratio is within its round.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles

import psutil

from benchmarks.instant_server import TEXT, instant_server, take_counts
from benchmarks.peers import Peer, litellm_proxy
from benchmarks.rounds import ratios, with_range
from benchmarks.runner_rig import PROMPT, Rig
from tests.support.cluster import new_database, throwaway_servers

STEPS = 5
THREADS = 8
LONE_TASKS = 40
# It is several times slower, so it gets this share of the tasks.
PROXY_SHARE = 0.15


def start_stacks(running, folder, base_url, with_proxy):
    servers = running.enter_context(throwaway_servers(folder / "state"))

    def peer(stack, url=base_url, beside=()):
        return running.enter_context(Peer(stack, url, new_database(servers), beside))

    stacks = {
        "Tierline": running.enter_context(Rig(servers, folder / "project", base_url, THREADS)),
        "DBOS": peer("dbos"),
        "DBOS, reading raw lines": peer("dbos-lines"),
        "The openai SDK, nothing recorded": peer("sdk"),
    }
    assert stacks["Tierline"].one("SHOW fsync") == "on"
    if with_proxy:
        url, pid = running.enter_context(litellm_proxy(folder, base_url))
        stacks["DBOS and LiteLLM"] = peer("dbos", url, [pid])
    return stacks


def timed(name, stack, base_url, tasks, threads):
    """Steps a second, and each step's milliseconds."""
    tasks = round(tasks * PROXY_SHARE) if "LiteLLM" in name else tasks
    take_counts(base_url)
    started_s = time.perf_counter()
    outputs = stack.run(tasks, STEPS, PROMPT, threads)
    elapsed_s = time.perf_counter() - started_s
    assert [output["answer"] for output in outputs] == [TEXT] * tasks
    assert take_counts(base_url)["calls"] == tasks * STEPS
    return tasks * STEPS / elapsed_s, [ms for output in outputs for ms in output["times_ms"]]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", type=int, default=400, help="in each round")
    parser.add_argument("--no-litellm", action="store_true")
    given = parser.parse_args(argv)
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        base_url = running.enter_context(instant_server())
        stacks = start_stacks(running, folder, base_url, not given.no_litellm)
        rates, lone_ms = ({name: [] for name in stacks} for _ in range(2))
        for name, stack in stacks.items():
            timed(name, stack, base_url, 50, THREADS)
        for _ in range(given.rounds):
            for name, stack in stacks.items():
                rates[name].append(timed(name, stack, base_url, given.tasks, THREADS)[0])
                lone_ms[name] += timed(name, stack, base_url, LONE_TASKS, 1)[1]
        stacks["Tierline"].assert_books_balance()
        for name, stack in stacks.items():
            percentiles = quantiles(lone_ms[name], n=100)
            rss_mib = sum(psutil.Process(pid).memory_info().rss for pid in stack.pids) / 2**20
            print(
                f"{name}: {median(rates[name]):.0f} steps a second, "
                f"{with_range(ratios(rates[name], rates['DBOS']))} times DBOS; a step alone "
                f"{percentiles[49]:.1f} ms (p99 {percentiles[98]:.1f} ms); {rss_mib:.0f} MiB"
            )


if __name__ == "__main__":
    main()
