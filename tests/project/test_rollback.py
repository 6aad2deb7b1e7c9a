"""What becomes of the tasks of a version that is rolled back."""

import json

import pytest

from tests.support.books import Books, ask
from tierline.project.policies import current_version

GOOD = [{"route": ["frontier"]}]
BAD = "{name: %s, rules: [{when: {tools: true}, route: frontier}, {route: cheap}]}"


@pytest.fixture
def books(shared_servers, tmp_path):
    for name in ("bad", "worse"):
        (tmp_path / f"{name}.yaml").write_text(BAD % name)
    with Books(shared_servers, tmp_path, GOOD) as books:
        yield books


def policy(books, *arguments):
    done = books.cli("policy", *arguments)
    assert done.exit_code == 0, done.output
    return done.stdout


def names(books, *task_ids):
    return [books.task(task_id)["policy_version"].partition("@")[0] for task_id in task_ids]


def test_queued_tasks_leave_every_version_that_it_passes(books):
    good = current_version(books.database)
    policy(books, "apply", "bad.yaml")
    on_bad = books.submit()
    policy(books, "apply", "worse.yaml")
    on_worse = [books.submit() for _ in range(3)]
    assert names(books, on_bad) == ["bad"]
    assert json.loads(policy(books, "rollback", good, "--json"))["moved_tasks"] == 4
    assert names(books, on_bad, *on_worse) == ["test"] * 4
    assert [row["policy_version"] for row in books.report("--by", "policy_version")["rows"]] == [
        good
    ]


def test_a_version_that_it_does_not_pass_keeps_its_tasks(books):
    oldest = books.submit()
    policy(books, "apply", "bad.yaml")
    policy(books, "apply", "worse.yaml")
    newest = books.submit()
    policy(books, "rollback")
    assert names(books, oldest, newest) == ["test", "bad"]


def test_a_task_that_slips_past_it_moves_as_it_starts(books):
    policy(books, "apply", "bad.yaml")
    bad = current_version(books.database)
    policy(books, "rollback")
    task_id = books.submit()
    # As a submission that read the version in force just before the rollback committed.
    books.sql("UPDATE tierline.tasks SET policy_version = %s WHERE id = %s", bad, task_id)
    assert books.leases.claim().policy_version == current_version(books.database)


def test_a_version_that_comes_back_is_no_longer_withdrawn(books):
    policy(books, "apply", "bad.yaml")
    policy(books, "rollback")
    policy(books, "apply", "bad.yaml")
    task_id = books.submit()
    policy(books, "apply", "worse.yaml")
    books.leases.claim()
    assert names(books, task_id) == ["bad"]


def test_tasks_that_have_begun_are_counted_and_move_on_request_or_retry(books):
    policy(books, "apply", "bad.yaml")
    running, cancelled = books.submit(), books.submit()
    books.leases.claim(), books.leases.claim()
    books.database.call("cancel_task", task_id=cancelled)
    assert "tierline policy move-tasks" in policy(books, "rollback")
    assert names(books, running, cancelled) == ["bad", "bad"]
    assert json.loads(policy(books, "move-tasks", "--json")) == {"moved_tasks": 1}
    assert names(books, running, cancelled) == ["test", "bad"]
    books.database.call("retry_task", task_id=cancelled, fresh_version=None, budget_usd=None)
    assert names(books, cancelled) == ["test"]


def test_a_step_is_read_under_the_version_that_decided_it(books):
    good = current_version(books.database)
    (books.folder / "policy.yaml").write_text(BAD % "bad")
    books.configure()
    task_id = books.run(ask("reply"))
    books.sql("UPDATE tierline.tasks SET policy_version = %s WHERE id = %s", good, task_id)
    [case] = json.loads(policy(books, "explain", "--task", task_id, "--json"))
    assert (case["ran_under"].partition("@")[0], case["rule"]) == ("bad", 2)
    policy(books, "replay", "all-frontier")
