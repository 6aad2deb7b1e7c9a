"""Whether a step costs more with many calls in flight, a cap, a long task or a long queue.

    python -m benchmarks.scale [--only in-flight|cap|length|queue]

The two sides of a ratio take turns, and a figure is the median and range of the rounds.
"""

import argparse
import signal
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.instant_server import instant_server, take_counts
from benchmarks.rounds import in_turns, ratios, with_range
from benchmarks.runner_rig import PROMPT, Rig
from tests.support.cluster import eventually, throwaway_servers
from tierline.db.database import Database, payload, record
from tierline.project.project import Project
from tierline.tasks.submissions import Submission, prepare

CALLS_IN_FLIGHT = 200
SLOW_CALL_S = 2
COMMIT_DELAY_MS = 10


def in_flight(servers, folder, base_url, rounds):
    steps = 3
    with Rig(servers, folder / "slow", base_url, CALLS_IN_FLIGHT, f"slow-{SLOW_CALL_S}") as rig:
        take_counts(base_url)
        outputs = rig.run(CALLS_IN_FLIGHT, steps)
        call_ms = [ms for output in outputs for ms in output["times_ms"]]
        connections = rig.one(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
            "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
        print(
            f"One runner: {take_counts(base_url)['most_in_flight']} calls of {SLOW_CALL_S} s "
            f"in flight on {connections} connections, in {rig.rss_mib():.0f} MiB; a step takes "
            f"{with_range([ms / 1000 / SLOW_CALL_S for ms in call_ms])} times its call"
        )


def cap(servers, folder, base_url, rounds):
    """A row's lock lasts until the commit, so slow commits would show a shared row."""
    with Rig(servers, folder / "capped", base_url, 32) as rig:
        name = rig.one("SELECT current_database()")
        for setting in (f"commit_delay = {COMMIT_DELAY_MS * 1000}", "commit_siblings = 0"):
            rig.connection.execute(f"ALTER DATABASE {name} SET {setting}")
        rig.restart_runner()
        capped, free = in_turns(
            rounds, *(lambda t=t: rig.steps_per_s(96, 5, tenant=t) for t in ("capped", "free"))
        )
        rig.assert_books_balance()
    print(
        f"With commits of {COMMIT_DELAY_MS} ms: {with_range(capped, 0)} steps a second under one "
        f"cap, {with_range(ratios(capped, free))} times the rate with none; one row locked by "
        f"each call's own commits would allow {1000 / COMMIT_DELAY_MS / 2:.0f}, by arithmetic"
    )


def length(servers, folder, base_url, rounds):
    with Rig(servers, folder / "long", base_url, 8) as rig:
        # `hurried` has a latency budget, so each of its steps also asks what is left of it.
        for workflow in ("task", "hurried"):
            long, short = in_turns(
                rounds, *(partial(_ms_a_step_of, rig, workflow, steps) for steps in (500, 50))
            )
            print(
                f"A step of a 500-step '{workflow}' takes {with_range(long, 1)} ms, "
                f"{with_range(ratios(long, short))} times that of a 50-step one"
            )


def _ms_a_step_of(rig, workflow, steps):
    """As the workflow timed them, so that the short tasks' extra submissions do not count."""
    outputs = rig.run(500 // steps, steps, workflow=workflow, threads=1)
    return mean(ms for output in outputs for ms in output["times_ms"])


def queue(servers, folder, base_url, rounds):
    with (
        Rig(servers, folder / "many", base_url, 8) as many,
        Rig(servers, folder / "few", base_url, 8) as few,
    ):
        for rig, tasks in ((many, 100_000), (few, 10_000)):
            _queue_up(rig, tasks)
        long, short = in_turns(rounds, lambda: _ms_a_step(many), lambda: _ms_a_step(few))
    print(
        f"With 100,000 tasks queued a step takes {with_range(long)} ms, "
        f"{with_range(ratios(long, short))} times what it does with 10,000"
    )


def _queue_up(rig, tasks):
    """Leaves the runner started and paused."""
    rig.kill("runner")
    job = Submission(workflow="task", input={"steps": 5, "prompt": PROMPT}, tenant="capped")
    with closing(Database(rig.database_url)) as database:
        task, task_input = prepare(database, Project(rig.folder), job)
        for _ in range(tasks // 1000):
            database.rows(
                """
                SELECT count(*) FROM generate_series(1, 1000) n, tierline.submit_task(:task || (
                    SELECT jsonb_build_object('id', gen_random_uuid(), 'trace_id',
                                              md5(random()::text)) WHERE n > 0), :input)
                """,
                task=record(task),
                input=payload(task_input),
            )
            database.call("fold", most=5000)
    rig.connection.execute("VACUUM ANALYZE")
    rig.start("runner", "worker")
    eventually(lambda: _steps_done(rig))
    rig.processes["runner"].send_signal(signal.SIGSTOP)


def _steps_done(rig):
    return rig.one("SELECT count(*) FROM tierline.charges")


def _ms_a_step(rig, window_s=2):
    before, started_s = _steps_done(rig), time.perf_counter()
    rig.processes["runner"].send_signal(signal.SIGCONT)
    time.sleep(window_s)
    rig.processes["runner"].send_signal(signal.SIGSTOP)
    return (time.perf_counter() - started_s) * 1000 / (_steps_done(rig) - before)


PARTS = {"in-flight": in_flight, "cap": cap, "length": length, "queue": queue}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args(argv)
    with (
        tempfile.TemporaryDirectory() as folder,
        throwaway_servers(Path(folder, "state")) as servers,
        instant_server() as base_url,
    ):
        for name in [given.only] if given.only else PARTS:
            PARTS[name](servers, Path(folder), base_url, given.rounds)


if __name__ == "__main__":
    main()
