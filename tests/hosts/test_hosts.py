"""One run on seven hosts, in which workers join, drain and lose their links. The tests read it."""

import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.hosts.fleet import THREADS, running_fleet
from tests.support.cluster import SMALL_MODEL, eventually
from tests.support.hosts import why_no_namespaces
from tierline_workers.convert.files import resolve_model

pytestmark = pytest.mark.skipif(bool(why_no_namespaces()), reason=str(why_no_namespaces()))

LOCK = 8
HOLD_A_LOCK = f"""
import os
from tierline.base.errors import Unavailable
from tierline.db.database import Database

database = Database(os.environ["TIERLINE_DATABASE_URL"], check_connections=False)
with database.transaction() as session:
    session.rows("SELECT pg_advisory_xact_lock({LOCK})")
    database.value("SELECT 1")
    print("locked", flush=True)
    input()
    try:
        database.value("SELECT 1")
    except Unavailable:
        print("gave up", flush=True)
    input()
"""
REQUEUES = "SELECT details FROM tierline.events WHERE type = 'requeued'"
ATTEMPTS = """
    SELECT t.key, s.name AS step, a.id, a.state, a.error_code, a.runner_id,
           a.started_at > s.finished_at AS is_after_its_step
    FROM tierline.attempts a JOIN tierline.steps s ON s.id = a.step_id
    JOIN tierline.tasks t ON t.id = a.task_id
"""


@pytest.fixture(scope="module")
def run(shared_servers, tmp_path_factory):
    """`shared_servers` has installed Postgres and Redis, which cannot be done from the hosts."""
    folder = tmp_path_factory.mktemp("hosts")
    with running_fleet(folder, resolve_model(SMALL_MODEL, base_dir=folder)) as fleet:
        run = SimpleNamespace(fleet=fleet, cluster=fleet.cluster, calls=fleet.provider.calls)
        # One name for all, as when machines are cloned.
        run.runner_hosts = [fleet.hosts.add("clone") for _ in range(3)]
        run.model_hosts = [fleet.hosts.add(f"model{number}") for number in range(3)]
        _play(run)
        yield run


def _play(run):
    fleet, cluster, provider = run.fleet, run.cluster, run.fleet.provider
    # Of each three, one stays but is cut off for a while, one drains, and one is lost for good.
    sites = stays, drains, is_lost = list(zip(run.runner_hosts, run.model_hosts, strict=True))

    def join(site):
        return fleet.start_runner(site[0]), fleet.start_model_worker(site[1])

    def see_work(*sites):
        before = [(fleet.calls_from(runner), fleet.answers_from(model)) for runner, model in sites]
        for (runner, model), (calls, answers) in zip(sites, before, strict=True):
            eventually(lambda: fleet.calls_from(runner) > calls, 90)  # noqa: B023
            eventually(lambda: fleet.answers_from(model) > answers, 90)  # noqa: B023

    def keep_back(*sites):
        latch = provider.keep_back([runner for runner, _ in sites])
        eventually(lambda: len(provider.kept_back) == THREADS * len(sites))
        return latch

    run.locker_host = fleet.hosts.add("locker")
    command = (sys.executable, "-Pc", HOLD_A_LOCK)
    run.locker = fleet.start(run.locker_host, *command, stdin=subprocess.PIPE, bufsize=0)
    run.staying, draining = join(stays), join(drains)
    eventually(lambda: "locked" in run.locker.log())
    run.was_locked = not cluster.value("SELECT pg_try_advisory_lock(%s)", LOCK)
    run.locker_host.cut()
    run.locker.stdin.write(b"\n")
    cluster.wait_until_healthy()

    with fleet.under_load():
        see_work(stays, drains)
        join(is_lost)
        see_work(is_lost)
        run.runner_names = cluster.sql("SELECT name FROM tierline.runners")

        latch = keep_back(drains)
        run.drained_calls = list(provider.kept_back)
        draining[0].terminate()
        eventually(lambda: fleet.is_answering(drains[1]))
        draining[1].terminate()
        eventually(lambda: "runner is stopping" in draining[0].log())
        latch.set()
        run.drain_statuses = [process.wait(60) for process in draining]
        returned = join(drains)
        see_work(*sites)
        run.before_cuts = SimpleNamespace(
            calls=list(run.calls),
            attempts=cluster.sql(ATTEMPTS),
            bases=cluster.sql("SELECT DISTINCT basis FROM finance.charges"),
            requeues=cluster.sql(REQUEUES),
        )

        latch = keep_back(stays, is_lost)
        run.cut_calls = list(provider.kept_back)
        eventually(lambda: fleet.is_answering(is_lost[1]))
        for host in (is_lost[1], is_lost[0], *stays):
            host.cut()
        latch.set()
        unfinished = "SELECT FROM tierline.tasks WHERE key = ANY (%s) AND finished_at IS NULL"
        eventually(lambda: not cluster.sql(unfinished, [call.key for call in run.cut_calls]))

        for host in stays:
            host.mend()
        see_work(stays)
        # So that what is left can only be done by the hosts that came back.
        for process in returned:
            process.terminate()
    run.drain_statuses += [process.wait(60) for process in returned]
    eventually(lambda: not cluster.sql("SELECT FROM tierline.tasks WHERE finished_at IS NULL"))


def test_every_accepted_task_ends_exactly_once(run):
    ends = run.cluster.sql(
        """
        SELECT key, state, array_agg(type) AS ends
        FROM tierline.tasks t JOIN tierline.events ON task_id = t.id
        WHERE type IN ('completed', 'failed', 'cancelled') GROUP BY 1, 2
        """
    )
    assert {end["key"]: (end["state"], end["ends"]) for end in ends} == {
        key: ("completed", ["completed"]) for key in run.fleet.accepted
    }


def test_no_finished_step_runs_again(run):
    assert [a for a in run.cluster.sql(ATTEMPTS) if a["is_after_its_step"]] == []
    for task in run.cluster.sql("SELECT key, output FROM tierline.tasks"):
        seconds = [c for c in run.calls if (c.key, c.step) == (task["key"], "second")]
        [prompt] = {call.prompt for call in seconds}
        assert task["output"][0] in prompt
        assert task["output"][1] in [call.answer for call in seconds]
    # Each of these was cut off in its last step, which alone was made again, and elsewhere.
    for cut in run.cut_calls:
        made = [(call.step, call.address) for call in run.calls if call.key == cut.key]
        assert [step for step, _ in made] == ["first", "second", "second"]
        assert made[-1][1] != cut.address


def test_joining_and_draining_pay_for_no_call_twice(run):
    before = run.before_cuts
    assert run.drain_statuses == [0, 0, 0, 0]
    assert len(run.drained_calls) == THREADS
    assert set(Counter((call.key, call.step) for call in before.calls).values()) == {1}
    # A request that no worker had taken yet is withdrawn, at no cost.
    made = [attempt for attempt in before.attempts if attempt["error_code"] != "stopping"]
    assert {attempt["state"] for attempt in made} <= {"accepted", "open"}
    assert set(Counter((attempt["key"], attempt["step"]) for attempt in made).values()) == {1}
    assert before.bases == [{"basis": "computed"}]
    assert "lost" not in str(before.requeues)
    assert "lost" in str(run.cluster.sql(REQUEUES))


def test_each_host_did_work_even_under_one_name(run):
    assert [runner["name"] for runner in run.runner_names] == ["runner-1@clone"] * 3
    assert {call.address for call in run.calls} == {host.address for host in run.runner_hosts}
    assert all(run.fleet.answers_from(host) for host in run.model_hosts)
    assert [process.poll() for process in run.staying] == [None, None]


def test_the_books_balance_against_the_providers_tally(run):
    def ledger():
        return run.cluster.sql(
            """
            SELECT t.key, c.step, c.basis, c.cost_usd + coalesce(sum(fix.cost_usd), 0) AS usd,
                   c.basis <> 'estimated' OR bool_or(fix.basis = 'computed') IS TRUE AS is_known
            FROM finance.charges c JOIN finance.tasks t USING (task_id)
            LEFT JOIN finance.charges fix ON fix.corrects_charge_id = c.charge_id
            WHERE c.tier = 'frontier' AND c.corrects_charge_id IS NULL
            GROUP BY c.charge_id, 1, 2, 3, c.cost_usd
            """
        )

    # Only the host that never came back leaves estimates; the other corrects its own.
    unheard = [call for call in run.cut_calls if call.address == run.runner_hosts[2].address]
    eventually(lambda: sum(not charge["is_known"] for charge in ledger()) == len(unheard))
    run.cluster.assert_books_balance()
    charges = ledger()
    estimated = {charge["key"] for charge in charges if charge["basis"] == "estimated"}
    assert estimated >= {call.key for call in run.cut_calls}
    known = [(c["key"], c["step"], c["usd"]) for c in charges if c["is_known"]]
    assert sorted(known) == sorted((c.key, c.step, c.usd) for c in run.calls if c not in unheard)
    unheard_usd = sum(call.usd for call in unheard)
    assert sum(usd for *_, usd in known) + unheard_usd == run.fleet.provider.tally_usd
    assert sum(charge["usd"] for charge in charges if not charge["is_known"]) >= unheard_usd


def test_a_statement_sent_into_a_dead_link_fails_and_does_not_hang(run):
    eventually(lambda: "gave up" in run.locker.log(), 30)


def test_postgres_ends_a_lost_hosts_sessions_and_frees_their_locks(run):
    assert run.was_locked
    lost = [run.locker_host.address, run.runner_hosts[2].address]
    sessions = "SELECT FROM pg_stat_activity WHERE host(client_addr) = ANY (%s)"
    eventually(lambda: not run.cluster.sql(sessions, lost), 30)
    assert run.cluster.value("SELECT pg_try_advisory_lock(%s)", LOCK)
