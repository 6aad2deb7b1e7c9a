"""Runs tasks under seeded faults, and checks that no task and no cent was lost.

python -m benchmarks.faults [--seed N] [--tasks N] [--rounds N] [--seconds N] [--keep FOLDER]

It starts Postgres, Redis, two APIs, four runners, two llama.cpp model workers and a scripted model
server, all on loopback, and stops by itself. Tasks have model steps, tools, escalations, sleeps,
signals and maps, some are cancelled, and one tenant's cap runs out. tests/faults/faults.py has each
kind of fault. The seed fixes the tasks and the order of faults, but not what each happens to hit.
`runner.lease` is the default; `step_timeout` is 30 s and tiers' `timeout` 5 s, so hangs play out.

Tierline's records are compared with five that it does not write: the submitter's list, the model
server's bill, and the logs of the tool, the workflows and the model workers. An estimate must lie
between its bill and its hold, and be for a call whose end nobody heard. One runner, model worker
and API are never killed, and may grow by 5% from the run's second quarter to its last.

The time to go on after a lost runner ends when the workflow runs again; for a task that has lost
two runners, at its claim; and for one that only the killable runners can take, when it is queued.
"""

import argparse
import pickle
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

from tests.faults import checks
from tests.faults.evidence import grouped
from tests.faults.storm import Size, Storm

_MOST_SHOWN = 10
# For the tasks that kill and hang their runners, and the last faults, to play out.
_TIME_TO_SETTLE_S = 400


def print_recoveries(whose, recoveries):
    plain_s = [each.took_s for each in recoveries if each.since_outage_s is None]
    if plain_s:
        print(
            f"went on after a lost {whose}: {len(plain_s)} times, "
            f"median {median(plain_s):.1f} s, longest {max(plain_s):.1f} s"
        )
    if compound := [each for each in recoveries if each.since_outage_s is not None]:
        print(
            f"after a lost {whose} and an outage of Postgres: {len(compound)} times, "
            f"longest {max(each.took_s for each in compound):.1f} s, "
            f"and {max(each.since_outage_s for each in compound):.1f} s from the outage's end"
        )


def print_tasks(evidence):
    since_s, until_s = evidence.load_s
    fates = Counter((task["error"] or task["state"]).partition(":")[0] for task in evidence.tasks)
    print(f"\n{len(evidence.accepted):,} tasks in {until_s - since_s:.0f} s: {dict(fates)}")
    print(f"{len(evidence.faults)} faults landed, of {len(set(evidence.faults))} kinds")
    print(f"exits: {dict(Counter(ending['name'] for ending in evidence.exits))}")
    errors = Counter(a["error_code"] or a["state"] for a in evidence.attempts)
    print(f"attempts: {dict(errors)}; {len(evidence.generations)} went to llama.cpp")
    print_recoveries("runner", list(checks.runner_recoveries(evidence)))
    print_recoveries("model worker", list(checks.model_worker_recoveries(evidence)))
    print(f"calls made on waking, for a step that had finished: {len(checks.late_calls(evidence))}")
    slowest_s = max((each["took_s"] for each in evidence.examinations), default=0)
    skipped = sum(each["skipped"] for each in evidence.examinations)
    print(
        f"doctor under load: {len(evidence.examinations)} times, slowest {slowest_s:.1f} s, "
        f"{skipped} checks skipped"
    )


def print_money(evidence):
    billed_usd = {call["span_id"]: call["usd"] for call in evidence.calls}
    charges = grouped((c for c in evidence.charges if c["tier"] != "local"), "span_id")
    print(f"\n{len(billed_usd):,} calls were billed, for ${sum(billed_usd.values())}")
    for name, is_estimate in (("exact", False), ("estimated", True)):
        ids = [
            i for i, rows in charges.items() if (rows[-1]["basis"] == "estimated") == is_estimate
        ]
        posted_usd = sum(charge["cost_usd"] for i in ids for charge in charges[i])
        print(
            f"{name}: {len(ids):,} charges, ${posted_usd:f}; "
            f"{sum(i in billed_usd for i in ids):,} of them billed, "
            f"${sum(billed_usd.get(i, 0) for i in ids)}"
        )
    print(f"corrections: {sum(charge['kind'] == 'correction' for charge in evidence.charges)}")
    print(f"billed under the cap of ${evidence.cap_usd}: ${checks.capped_bill_usd(evidence)}")


def print_memory(evidence):
    print("\nresident MiB: the median of each quarter of the run, and the peak")
    for name, samples in evidence.memory_mib.items():
        figures = [*checks.memory_by_quarter_mib(evidence, name), max(mib for _, mib in samples)]
        print(f"{name:28}", *(f"{mib:7.1f}" for mib in figures))


def print_checks(evidence):
    """Whether all held."""
    print()
    all_held = True
    for check in checks.LONG_RUN_CHECKS:
        problems = list(check(evidence))
        all_held &= not problems
        print("FAIL" if problems else "ok  ", check.__name__.replace("_", " "))
        for problem in problems[:_MOST_SHOWN]:
            print("    ", problem)
    return all_held


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3, help="of every kind of fault")
    parser.add_argument("--seconds", type=float, default=400, help="to spread both over")
    parser.add_argument("--keep", type=Path, help="a new folder, for the logs and the evidence")
    given = parser.parse_args()
    size = Size(given.tasks, given.rounds, given.seconds, given.seconds * 1.5 + _TIME_TO_SETTLE_S)
    # So that its processes are stopped then too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    print(f"seed {given.seed}, {size}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given.keep or Path(scratch, "project")).resolve()
        folder.mkdir()
        with Storm(folder, size, given.seed, say=print) as storm:
            evidence = storm.run()
        (folder / "evidence.pickle").write_bytes(pickle.dumps(evidence))
    for print_part in (print_tasks, print_money, print_memory):
        print_part(evidence)
    sys.exit(0 if print_checks(evidence) else 1)


if __name__ == "__main__":
    main()
