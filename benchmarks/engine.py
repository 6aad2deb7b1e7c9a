"""Steps a second, time a step and memory: Tierline beside DBOS, with and without LiteLLM.

    python -m benchmarks.engine [--rounds 5] [--tasks 300] [--threads 8]

Five-step tasks stream from an instant loopback server, on one process each and one Postgres with
fsync on. Stacks take turns in each round, and a ratio is within its round. Added time is a
lone step's, less the median of the same call with nothing recorded.

Tierline's tasks come as Celery messages, with the journal, a policy, a task budget, a tenant's cap,
the ledger, spans and the finance sums. Postgres shares the cores, and memory leaves it and Redis
out. The SDK's stream opens a connection for each call, and raw lines do not.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import quantiles

import psutil

from benchmarks.instant_server import TEXT, instant_server, take_counts
from benchmarks.peers import Peer, litellm_proxy
from benchmarks.rounds import in_turns, ratios, with_range
from benchmarks.runner_rig import PROMPT, Rig
from tests.support.cluster import new_database, throwaway_servers

STEPS = 5
UNRECORDED = "The openai SDK, reading raw lines, nothing recorded"
LONE_TASKS = 30
# It is several times slower, so it gets this share of the tasks.
PROXY_SHARE = 0.15


def start_stacks(running, folder, base_url, threads, with_proxy):
    servers = running.enter_context(throwaway_servers(folder / "state"))

    def peer(stack, url=base_url, beside=()):
        return running.enter_context(Peer(stack, url, new_database(servers), beside))

    stacks = {
        "Tierline": running.enter_context(Rig(servers, folder / "project", base_url, threads)),
        "DBOS": peer("dbos"),
        "DBOS, reading raw lines": peer("dbos-lines"),
        UNRECORDED: peer("sdk-lines"),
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
    parser.add_argument("--tasks", type=int, default=300, help="in each round")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--no-litellm", action="store_true")
    given = parser.parse_args(argv)
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        base_url = running.enter_context(instant_server())
        stacks = start_stacks(running, folder, base_url, given.threads, not given.no_litellm)

        def measure(name):
            rate, _ = timed(name, stacks[name], base_url, given.tasks, given.threads)
            return rate, timed(name, stacks[name], base_url, LONE_TASKS, 1)[1]

        rounds = in_turns(given.rounds, *(partial(measure, name) for name in stacks))
        rates = {name: [rate for rate, _ in own] for name, own in zip(stacks, rounds, strict=True)}
        lone_ms = {
            name: quantiles([ms for _, times_ms in own for ms in times_ms], n=100)
            for name, own in zip(stacks, rounds, strict=True)
        }
        stacks["Tierline"].assert_books_balance()
        for name, stack in stacks.items():
            added_ms = [lone_ms[name][place] - lone_ms[UNRECORDED][49] for place in (49, 98)]
            rss_mib = sum(psutil.Process(pid).memory_info().rss for pid in stack.pids) / 2**20
            print(
                f"{name}: {with_range(rates[name], 0)} steps a second; Tierline does "
                f"{with_range(ratios(rates['Tierline'], rates[name]))} times that; it adds "
                f"{added_ms[0]:.1f} ms (p99 {added_ms[1]:.1f} ms); {rss_mib:.0f} MiB"
            )


if __name__ == "__main__":
    main()
