"""What one step costs Postgres: CPU, commits, write-ahead log and disk.

    python -m benchmarks.database_cost [--tasks 1000]

Each five-step task's submission, claim, end and folding into the finance sums is included.
"""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.instant_server import instant_server
from benchmarks.runner_rig import Rig
from tests.support.cluster import throwaway_servers

STEPS = 5


def _cpu_ms(process):
    total_s = 0
    for member in (process, *process.children()):
        with suppress(psutil.NoSuchProcess):
            total_s += sum(member.cpu_times()[:4])
    return total_s * 1000


def _read_meters(rig):
    postgres = psutil.Process(rig.one("SELECT pg_backend_pid()")).parent()
    return {
        "ms of Postgres's CPU": _cpu_ms(postgres),
        "ms of the runner's CPU": _cpu_ms(psutil.Process(rig.pids[0])),
        "commits that write": rig.one("SELECT txid_snapshot_xmax(txid_current_snapshot())"),
        "KiB of write-ahead log": rig.one("SELECT (pg_current_wal_lsn() - '0/0')::float8") / 1024,
        "KiB on disk": rig.one("SELECT pg_database_size(current_database())") / 1024,
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tasks", type=int, default=1000)
    tasks = parser.parse_args(argv).tasks
    with (
        tempfile.TemporaryDirectory() as folder,
        throwaway_servers(Path(folder, "state")) as servers,
        instant_server() as base_url,
        Rig(servers, Path(folder, "project"), base_url, 8) as rig,
    ):
        rig.run(200, STEPS)
        before = _read_meters(rig)
        rig.run(tasks, STEPS)
        after = _read_meters(rig)
    costs = (f"{(after[name] - before[name]) / tasks / STEPS:.2f} {name}" for name in before)
    print("A step takes", ", ".join(costs))


if __name__ == "__main__":
    main()
