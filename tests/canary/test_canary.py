import json
import re
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import yaml

from tests.support import manual
from tests.support.books import Books, ask
from tierline.base.errors import Conflict
from tierline.canary.canaries import promote_canary, read_canary, watch_canary
from tierline.project.policies import current_version, history, load_policy, rollback_target
from tierline.steps.execution import Execution

CANDIDATE = yaml.safe_dump({"name": "new", "rules": [{"route": ["cheap"], "repairs": 0}]})
HOOK = {"desk": {"url": "http://127.0.0.1/unused", "secret_env": "SECRET"}}


class Trial(Books):
    def canary(self, *arguments):
        done = self.cli("policy", "canary", *arguments, "--json")
        assert done.exit_code == 0, done.stderr
        return json.loads(done.stdout)

    def start(self, *options, file="new.yaml"):
        return self.canary("start", file, "--share", "50%", "--wait", "1h", *options)

    def run_queued(self):
        """Each task under its own version, as in a runner."""

        def execution(task, config, _, *more, **hooks):
            version = self.task(task.id)["policy_version"]
            return Execution(task, config, load_policy(self.database, version), *more, **hooks)

        with patch("tests.support.books.Execution", execution):
            super().run_queued()

    def name(self, task_id):
        return self.task(task_id)["policy_version"].partition("@")[0]

    def one_of_each(self, *steps, **options):
        found, number = {}, self.value("SELECT count(*) FROM tierline.tasks")
        while len(found) < 2:
            task_id = self.submit(*steps, key=f"k{(number := number + 1)}", **options)
            found[self.name(task_id)] = task_id
        return found["test"], found["new"]

    def pass_time(self, interval):
        self.sql("UPDATE tierline.events SET at = at - %s::interval", interval)
        self.sql("UPDATE tierline.canary_tasks SET read_at = read_at - %s::interval", interval)

    def watch(self):
        for _ in range(2):
            watch_canary(self.database)
        return read_canary(self.database)


@pytest.fixture
def trial(shared_servers, tmp_path):
    (tmp_path / "new.yaml").write_text(CANDIDATE)
    with Trial(shared_servers, tmp_path, webhooks=HOOK) as trial:
        yield trial


def rates(canary, name, age):
    [found] = [m for m in canary.comparison.measures if (m.name, m.age) == (name, age)]
    return found.baseline, found.canary


def read(canary, age):
    return sum(canary.comparison.tasks_read[age].values())


def test_a_task_keeps_its_side(trial):
    earlier = trial.submit(key="earlier")
    trial.start()
    old, new = trial.one_of_each(ask("a"))
    given = trial.canary("status")["tasks"]
    assert trial.submit(ask("a"), key=trial.task(new)["key"]) == new
    for share in ("0.1%", "99%"):
        trial.canary("share", share)
        for first, name in ((old, "test"), (new, "new")):
            redo = trial.submit(redo_of=str(first))
            assert trial.name(redo) == trial.name(trial.submit(redo_of=str(redo))) == name
            trial.database.call("cancel_task", task_id=first)
            trial.database.call("retry_task", task_id=first, fresh_version=1, budget_usd=None)
            assert trial.name(first) == name
    assert trial.name(earlier) == "test"
    assert trial.canary("status")["tasks"] == given
    shares = trial.sql(
        "SELECT avg((one < 0.1)::int)::float AS own, "
        "avg((one < 0.1 AND two < 0.1)::int)::float AS both "
        "FROM generate_series(1, 10000) n, tierline.canary_place(1, 't', n::text) one, "
        "tierline.canary_place(2, 't', n::text) two"
    )
    assert shares == [pytest.approx({"own": 0.1, "both": 0.01}, abs=0.007)]


def test_evals_are_in_neither_arm(trial):
    trial.start()
    _, new = trial.one_of_each()
    trial.sql("UPDATE tierline.tasks SET purpose = 'eval'")
    assert trial.canary("stop")["tasks"] == {"baseline": 0, "canary": 0}
    assert trial.name(new) == "new"


def test_a_failing_canary_is_rolled_back_once_and_its_queue_goes_back(trial):
    trial.start()
    for number in range(50):
        trial.submit(ask("a", rejected_by=["cheap"]), key=f"t{number}", script={"resolved": True})
    trial.run_queued()
    _, queued = trial.one_of_each()
    assert read(trial.watch(), "deadline") == 0
    trial.pass_time("6 min")
    with ThreadPoolExecutor(6) as runners:
        list(runners.map(watch_canary, [trial.database] * 12))
    canary = trial.watch()
    assert (canary.state, canary.comparison.verdict) == ("rolled_back", "worse")
    assert read(canary, "deadline") == 50
    arms = "SELECT count(*) FROM tierline.canary_tasks GROUP BY is_canary ORDER BY is_canary"
    assert list(canary.tasks.values()) == [arm["count"] for arm in trial.sql(arms)]
    assert trial.value("SELECT count(*) FROM tierline.canary_tasks WHERE NOT is_counted") == 0
    assert rates(canary, "failed or stuck", "deadline") == (0, 1)
    [alert] = trial.sql("SELECT * FROM tierline.quality_alerts")
    assert alert["cause"] == "canary"
    assert "failed or stuck at the deadline is up by at least" in alert["message"]
    [sent] = trial.sql("SELECT details FROM tierline.deliveries WHERE type = 'quality_alert'")
    assert sent["details"]["version"] == canary.version
    assert trial.name(queued) == "test"
    begun = trial.sql("SELECT state FROM tierline.tasks WHERE policy_version = %s", canary.version)
    assert {row["state"] for row in begun} == {"failed"}
    assert {trial.name(trial.submit()) for _ in range(8)} == {"test"}
    shown = trial.cli("policy", "canary", "status").stdout
    assert re.search(r"failed or stuck .* \+[\d.]+ to \+100.0 points .* worse", shown)
    assert re.search(r"reworked +60.0 min +- +- +- +2 points +too early", shown)

    failed = trial.value("SELECT id FROM tierline.tasks WHERE state = 'failed' LIMIT 1")
    trial.database.call("retry_task", task_id=failed, fresh_version=None, budget_usd=None)
    trial.run_queued()
    assert (trial.name(failed), trial.task(failed)["state"]) == ("test", "completed")
    assert "already rolled back" in trial.cli("policy", "rollback").stderr
    (trial.folder / "policy.yaml").write_text(CANDIDATE)
    trial.configure()
    assert current_version(trial.database) == canary.baseline_version
    assert trial.cli("policy", "apply", "all-frontier").exit_code == 0
    assert rollback_target(trial.database) == canary.baseline_version


def test_a_hanging_canary_is_rolled_back_but_a_queue_is_not_held_against_it(trial):
    version = trial.start()["version"]
    for number in range(30):
        trial.submit(key=f"t{number}")
    trial.pass_time("6 min")
    assert read(trial.watch(), "deadline") == 0
    while lease := trial.leases.claim():
        if lease.policy_version != version:
            trial.sql(
                "SELECT tierline.finish_task(id, fence) FROM tierline.tasks "
                "WHERE state = 'running' AND policy_version <> %s",
                version,
            )
    trial.sql("UPDATE tierline.canary_tasks SET read_at = now()")
    assert read(trial.watch(), "deadline") == 0
    trial.pass_time("6 min")
    assert watch_canary(trial.database, most=3)
    assert read(read_canary(trial.database), "deadline") == 3
    assert sum(read_canary(trial.database).tasks.values()) == 30
    assert trial.watch().state == "rolled_back"


def test_outcomes_are_read_at_the_wait_with_the_cost_of_redos(trial):
    trial.start()
    old, new = trial.one_of_each(ask("a"))
    for row in trial.sql("SELECT id FROM tierline.tasks WHERE id NOT IN (%s, %s)", old, new):
        trial.database.call("cancel_task", task_id=row["id"])
    trial.run_queued()
    trial.pass_time("59 min")
    assert (read(trial.watch(), "deadline"), read(trial.watch(), "wait")) == (2, 0)
    assert rates(trial.watch(), "cost per task", "deadline") == pytest.approx((0.00014, 0.00014))
    trial.outcome(old, event="resolved")
    trial.run(ask("a"), redo_of=str(new))
    trial.pass_time("2 min")
    canary = trial.watch()
    assert rates(canary, "resolved", "wait") == (1, 1)
    assert rates(canary, "reworked", "wait") == (0, 1)
    assert rates(canary, "cost per resolved task", "wait") == pytest.approx((0.00014, 0.00028))
    trial.outcome(old, event="reopened")
    trial.pass_time("1 day")
    assert trial.watch() == canary


def test_waiting_for_a_person_is_neither_stuck_nor_unresolved(trial):
    trial.start()
    trial.one_of_each(ask("a"), {"approve": "a"})
    trial.run_queued()
    trial.pass_time("2 hours")
    canary = trial.watch()
    assert rates(canary, "failed or stuck", "deadline") == (0, 0)
    assert rates(canary, "unresolved", "wait") == rates(canary, "resolved", "wait") == (0, 0)


def test_only_a_person_promotes(trial):
    off = [f"--tolerance={name}=off" for name in ("resolution", "rework", "cost", "latency")]
    started = trial.start(*off, "--tolerance", "failure=90%")
    assert "add --force" in trial.cli("policy", "canary", "promote").stderr
    for number in range(30):
        trial.submit(key=f"t{number}")
    trial.run_queued()
    trial.pass_time("2 hours")
    canary = trial.watch()
    assert (canary.state, canary.comparison.verdict) == ("running", "no_worse")
    assert current_version(trial.database) == started["baseline_version"]
    _, queued = trial.one_of_each()
    assert trial.canary("promote", "--note", "Fine")["state"] == "promoted"
    assert trial.name(queued) == trial.name(trial.submit()) == "new"
    assert [(row["source"], row["note"], row["in_force"]) for row in history(trial.database)] == [
        ("apply", "Promoted canary 1: Fine", True),
        ("canary", "Canary 1 on 50% of tasks, promoted", False),
        ("start", None, False),
    ]
    with pytest.raises(Conflict):
        promote_canary(trial.database, 1, None, None)
    assert rollback_target(trial.database) == started["baseline_version"]


def test_other_changes_of_policy_end_it(trial):
    baseline = current_version(trial.database)
    for command, state, name in [
        (["apply"], "stopped", "test"),
        (["rollback", baseline], "stopped", "test"),
        (["apply", "all-frontier"], "superseded", "all-frontier"),
        (["rollback", baseline], "superseded", "test"),
        (["apply", "new.yaml"], "promoted", "new"),
    ]:
        started = trial.canary("start", "new.yaml", "--share", "99%")
        assert rollback_target(trial.database) == started["baseline_version"]
        queued = trial.submit(key="/".join([*command, state]))
        assert trial.name(queued) == "new"
        assert trial.cli("policy", *command).exit_code == 0
        assert (trial.canary("status")["state"], trial.name(queued)) == (state, name)
    assert trial.canary("status", 3)["state"] == "superseded"


def test_a_restart_ends_it_only_for_a_file_changed_since(trial):
    file, baseline = trial.folder / "policy.yaml", current_version(trial.database)
    file.write_text(CANDIDATE)
    trial.start(file="policy.yaml")
    trial.configure()
    assert trial.canary("stop")["state"] == "stopped"
    trial.configure()
    assert current_version(trial.database) == baseline
    trial.start()
    file.write_text(CANDIDATE.replace("new", "third"))
    trial.configure()
    assert trial.canary("status")["state"] == "superseded"


def test_mistakes_get_one_line(trial):
    def refused(*arguments):
        done = trial.cli("policy", "canary", *arguments)
        assert done.exit_code != 0
        return done.stderr

    assert trial.canary("status") is None
    assert not watch_canary(trial.database)
    for arguments in (["stop"], ["promote"], ["share", "5%"]):
        assert "no canary is running" in refused(*arguments)
    assert "there is no canary" in refused("status", 10**30)
    for option, message in [
        *((f"--share={share}", "is not a share") for share in ("0", "1", "10", "nan", "lots")),
        ("--tolerance=costs=1%", "did you mean 'cost'"),
        *((f"--tolerance=cost={part}", "is no tolerance") for part in ("5", "-1%", "inf%", "")),
        ("--wait=soon", "not a length of time"),
        ("--wait=1m", "shorter than the deadline"),
        ("--deadline=0", "at least 1s"),
    ]:
        assert message in refused("start", "new.yaml", option)
    assert "already in force" in refused("start", "policy.yaml")
    (trial.folder / "bad.yaml").write_text(CANDIDATE.replace("cheap", "absent"))
    assert "absent" in refused("start", "bad.yaml", "--force")
    gaps = {"name": "gaps", "rules": [{"when": {"step": "a"}, "route": ["cheap"]}]}
    (trial.folder / "gaps.yaml").write_text(yaml.safe_dump(gaps))
    assert "add --force" in refused("start", "gaps.yaml")
    # The workflow `quiet` is resolved by three days of silence.
    assert trial.canary("start", "gaps.yaml", "--force")["wait_s"] == 3 * 86400 + 300
    assert "running already" in refused("start", "new.yaml")
    trial.canary("stop")
    rule = {"route": ["cheap", "frontier"], "floor": {"min_agreement": 0.9}}
    (trial.folder / "floor.yaml").write_text(yaml.safe_dump({"name": "floor", "rules": [rule]}))
    assert "Rule 1 has a new floor" in trial.cli("policy", "canary", "start", "floor.yaml").stderr


def test_the_manuals_examples_run(trial):
    (trial.folder / "mine.yaml").write_text(CANDIDATE)
    scripts = manual.blocks("engineers/trying-changes", "sh", "Run a canary")
    for line in manual.commands("".join(scripts)):
        done = trial.cli(*line)
        assert done.exit_code == 0, (line, done.stderr)
