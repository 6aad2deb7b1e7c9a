"""Tasks that park for a signal, a person or a time."""

import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from uuid import uuid4

import pytest

from tests.support.cluster import eventually
from tierline import Conflict, InvalidRequest, NotFound


@pytest.fixture(scope="module")
def cluster(start_cluster):
    # With one thread, any task that held it while waiting would block every other test here.
    return start_cluster(runner={"threads": 1})


def parked(cluster, workflow, job):
    handle = cluster.client.submit(workflow, job)
    eventually(lambda: handle.get()["state"] == "waiting")
    return handle


def question_of(cluster, handle):
    [question] = eventually(lambda: cluster.client.questions(task_id=handle.id))
    return question


def test_a_parked_task_holds_no_thread_and_outlasts_its_runner(cluster):
    handle = parked(cluster, "converse", {"n": 1, "timeout": "2d"})
    assert handle.get()["waiting_for"] == "reply"
    assert cluster.run("echo", {})["state"] == "completed"
    cluster.restart_runner()
    assert cluster.cli("signal", handle.id, "reply", '{"text": "Back."}').returncode == 0
    assert handle.result(60) == ["Back."]
    times = handle.get()["latency"]
    assert times["waiting_ms"] > 0
    assert times["controller_ms"] >= 0


def test_signals_that_come_early_twice_or_out_of_turn_count_once_by_their_id(cluster):
    handle = cluster.client.submit("converse", {"n": 4, "latch": "early"})
    path = f"/v1/tasks/{handle.id}/signals"
    sent = [
        ("other", {"value": 1}),
        ("reply", {"value": {"text": "one"}, "id": "m1"}),
        ("reply", {"value": {"text": "one"}, "id": "m1"}),
        ("reply", {"value": "not a reply"}),
        ("reply", {"value": {"text": "two"}}),
        ("reply", {"value": {"text": "two"}}),
        ("reply", {"value": {"text": "one"}, "id": "m3"}),
    ]
    statuses = [cluster.http.post(f"{path}/{name}", json=body).status_code for name, body in sent]
    assert statuses == [202, 202, 200, 202, 202, 202, 202]
    cluster.write("early.open", "")
    assert handle.result(60) == ["one", "two", "two", "one"]
    shown = cluster.cli("show", handle.id).stdout
    assert "other is not taken" in shown
    assert "reply was rejected" in shown


def test_no_signal_is_lost_in_a_race_with_parking(cluster):
    def converse(_):
        handle = cluster.client.submit("converse", {"n": 5})
        for number in range(5):
            handle.signal("reply", {"text": str(number)})
        return handle.result(60)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(converse, range(12))) == [list("01234")] * 12


def test_a_wrong_value_is_refused_and_the_task_waits_on(cluster):
    handle = parked(cluster, "converse", {"n": 1})
    with pytest.raises(InvalidRequest, match="'text' is a required property"):
        handle.signal("reply", {"txt": "Hi"})
    # Only the model's own validator can see this one.
    handle.signal("reply", {"text": "spam"})
    assert "that is spam" in eventually(lambda: handle.get()["signals"][0]["rejection"])
    handle.signal("reply", {"text": "nul \x00"}, id="last")
    assert handle.result(60) == ["nul \x00"]
    assert not handle.signal("reply", {"text": "nul \x00"}, id="last")
    with pytest.raises(Conflict, match="has completed"):
        handle.signal("reply", {"text": "Too late."})
    with pytest.raises(NotFound):
        cluster.client.task(uuid4()).signal("reply", 1)


def test_a_wait_gives_none_when_its_time_is_up(cluster):
    assert cluster.run("converse", {"n": 2, "timeout": 0.2})["output"] == [None, None]


def test_a_parked_task_can_be_cancelled_and_retried(cluster):
    handle = parked(cluster, "converse", {"n": 2})
    handle.signal("reply", {"text": "one"})
    eventually(lambda: len(handle.get()["steps"]) == 2)
    handle.cancel()
    handle.signal("reply", {"text": "two"})
    assert handle.get()["state"] == "cancelled"
    handle.retry(fresh=True)
    assert handle.result(60) == ["one", "two"]


def test_time_and_ids_replay_and_sleep_counts_as_waiting(cluster, server):
    task = cluster.run("nap", {})
    assert task["output"] >= 2
    assert len(server.requests) == 1
    assert task["latency"]["waiting_ms"] > 0
    assert "waiting" in [event["type"] for event in cluster.client.task(task["id"]).events()]


def test_an_approval_that_changes_nothing_is_charged_and_is_no_rework(cluster, server):
    handle = cluster.client.submit("approve", {})
    question = question_of(cluster, handle)
    assert (question["question"], question["draft"]) == ("Send it?", "A fine answer.")
    assert question["id"] in cluster.cli("questions").stdout
    for _ in range(2):
        assert cluster.cli("answer", question["id"], "--approve", "--minutes", 3).returncode == 0
    task = handle.wait(60)
    assert (task["output"], task["reworked"]) == ("A fine answer.", False)
    assert Decimal(task["cost_usd"]) == server.tally_usd + Decimal("1.5")
    assert question["id"] not in cluster.cli("questions", "--json").stdout
    with pytest.raises(Conflict):
        cluster.client.answer(question["id"], "Too late.")


def test_an_edit_is_rework_and_usual_minutes_are_an_estimate(cluster, server):
    handle = cluster.client.submit("approve", {"minutes": 4}, tenant="edits")
    with pytest.raises(InvalidRequest, match="is not of type 'string'"):
        cluster.client.answer(question_of(cluster, handle)["id"], 5)
    handle.signal("approve", "A finer answer.")
    task = handle.wait(60)
    assert (task["output"], task["outcome"], task["reworked"]) == (
        "A finer answer.",
        "resolved",
        True,
    )
    charge = cluster.charges(handle.id)[-1]
    assert (charge["kind"], charge["basis"], charge["cost_usd"]) == ("human", "estimated", 2)
    report = json.loads(cluster.cli("report", "--json", "--tenant", "edits").stdout)
    assert report["total"]["rework_rate"] == 1
    assert "edited" in cluster.cli("show", handle.id).stdout


def test_a_yes_or_no_is_no_edit_and_unknown_minutes_are_unpriced(cluster, server):
    handle = cluster.client.submit("approve", {"yes_or_no": True})
    question = question_of(cluster, handle)
    with pytest.raises(InvalidRequest, match="give a value"):
        cluster.client.approve(question["id"])
    cluster.client.answer(question["id"], False)
    task = handle.wait(60)
    assert (task["output"], task["reworked"]) == (False, False)
    assert cluster.charges(handle.id)[-1]["basis"] == "unpriced"


def test_a_question_that_expires_approves_nothing_and_charges_nobody(cluster, server):
    task = cluster.run("approve", {"timeout": 0.1})
    assert task["output"] is None
    assert [charge["kind"] for charge in cluster.charges(task["id"])] == ["model"]


@pytest.mark.parametrize("forever", [False, True])
def test_a_workflow_that_catches_its_own_parking_is_told_what_to_change(cluster, forever):
    assert "write `except Exception`" in cluster.run("swallow", {"forever": forever})["error"]
