"""Signals and answers through the API and the dashboard: repeats, and whose time counts."""

import re
from decimal import Decimal

import pytest

from tests.auth.site import ADMIN_KEY
from tierline import Client, Conflict, InvalidRequest

FINE, RUDE = {"text": "Fine."}, {"text": "rude"}


@pytest.fixture
def client(site):
    with Client(site.url, ADMIN_KEY) as client:
        yield client


def consult(site, client, **job):
    handle = client.submit("consult", job)
    site.books.run_queued()
    return handle


def question_of(client, handle):
    return client.questions(task_id=handle.id)[0]["id"]


def minutes_of(site, handle):
    """Each charge's, once the task has run as far as it can. The rate is $30 an hour."""
    site.books.run_queued()
    query = "SELECT cost_usd FROM finance.charges WHERE task_id = %s ORDER BY charge_id"
    return [row["cost_usd"] and row["cost_usd"] * 2 for row in site.books.sql(query, handle.id)]


def test_only_an_id_marks_a_signal_as_a_repeat(site, client):
    handle = consult(site, client, waits=5)
    path = f"/v1/tasks/{handle.id}/signals/word"
    bodies = [{"value": "yes"}] * 2 + [{"value": "yes", "id": "m1", "human_minutes": 1}] * 2
    statuses = [site.send(ADMIN_KEY, "POST", path, json=body).status_code for body in bodies]
    assert statuses == [202, 202, 202, 200]
    assert handle.signal("word", "yes") and handle.signal("word", "yes")
    handle.signal("check", FINE, human_minutes=2)
    assert minutes_of(site, handle) == [1, 2]
    assert handle.result(0) == ["yes"] * 5 + [FINE]


@pytest.mark.parametrize(
    ("given", "usual", "charged"), [(4, 3, 4), (None, 3, 3), (None, None, None)]
)
def test_minutes_count_once_when_the_task_is_cancelled_before_it_takes_the_answer(
    site, client, given, usual, charged
):
    handle = consult(site, client, minutes=usual)
    client.answer(question_of(client, handle), FINE, human_minutes=given)
    handle.cancel()
    assert minutes_of(site, handle) == [charged]
    handle.retry()
    assert (minutes_of(site, handle), handle.result(0)) == ([charged], [FINE])


@pytest.mark.parametrize("ending", ["cancelled", "expired", "answered"])
def test_minutes_count_once_when_the_answer_comes_too_late(site, client, ending):
    handle = consult(site, client)
    question = question_of(client, handle)
    if ending == "cancelled":
        handle.cancel()
    elif ending == "expired":
        site.books.sql("UPDATE tierline.steps SET wake_at = now() WHERE id = %s", question)
    else:
        client.approve(question, human_minutes=0)
    for _ in range(2):
        with pytest.raises(Conflict, match="minutes"):
            client.answer(question, FINE, human_minutes=5)
    assert sum(minutes_of(site, handle)) == 5


def test_minutes_count_for_each_answer_that_the_workflow_refuses(site, client):
    handle = consult(site, client, minutes=9)
    question = question_of(client, handle)
    client.answer(question, RUDE, human_minutes=2)
    assert minutes_of(site, handle) == [2]
    client.answer(question, FINE, human_minutes=2)
    assert (minutes_of(site, handle), handle.result(0)) == ([2, 2], [FINE])


def test_the_minutes_of_a_misfit_count_and_not_again_when_it_is_mended(site, client):
    handle = consult(site, client)
    for value in (1, 2):
        with pytest.raises(InvalidRequest, match="does not fit"):
            handle.signal("check", value, human_minutes=6)
    assert minutes_of(site, handle) == [6]
    handle.signal("check", FINE, human_minutes=6)
    assert (minutes_of(site, handle), handle.result(0)) == ([6], [FINE])


def test_minutes_count_for_a_signal_that_nothing_takes(site, client):
    handle = consult(site, client)
    handle.signal("chekc", FINE, human_minutes=7)
    handle.signal("check", FINE, human_minutes=1)
    assert sorted(minutes_of(site, handle)) == [1, 7]
    with pytest.raises(Conflict, match="has completed"):
        handle.signal("check", FINE, human_minutes=1)
    assert Decimal(handle.get()["cost_usd"]) == Decimal("4.5")


def test_a_form_sent_twice_counts_once_and_a_second_persons_form_counts_too(site, client):
    handle = consult(site, client)
    path = f"/inbox/{question_of(client, handle)}"
    pages = [site.send(ADMIN_KEY, "GET", path).text for _ in range(2)]
    first, second = (re.search(r'name="id" value="([^"]+)"', page)[1] for page in pages)
    for form_id in (first, first, second):
        fields = {"action": "answer", "value-0": "Draft.", "human_minutes": "3", "id": form_id}
        site.post_form(ADMIN_KEY, path, **fields)
    assert minutes_of(site, handle) == [3, 3]
