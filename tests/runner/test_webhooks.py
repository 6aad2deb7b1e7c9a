import pytest

from tests.support.cluster import eventually
from tests.support.receiver import Receiver


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def cluster(start_cluster, receiver):
    webhooks = {
        "all": receiver.webhook("/all", region="us"),
        "inbox": receiver.webhook("/inbox", events=["question"], region="eu"),
    }
    return start_cluster(webhooks=webhooks)


def test_a_tasks_end_is_sent_signed_to_those_who_listen(cluster, receiver):
    done = cluster.run("echo", {"n": "é \x00"}, key="k1")
    failed = cluster.run("echo", {"raise": "broken"})
    [message] = eventually(lambda: receiver.got("/all", task_id=done["id"]))
    assert message["type"] == "completed"
    assert (message["data"]["key"], message["data"]["output"]) == ("k1", {"n": "é \x00"})
    [message] = eventually(lambda: receiver.got("/all", task_id=failed["id"]))
    assert (message["type"], message["data"]["error"]) == ("failed", "ValueError: broken")
    assert not receiver.got("/inbox")
    assert "failed with ValueError" in cluster.log("runner")
    assert "broken" not in cluster.log("runner")


def test_a_question_is_sent_with_its_text_only_where_its_data_may_go(cluster, receiver):
    handle = cluster.client.submit("approve_privately", {})
    [near] = eventually(lambda: receiver.got("/inbox", task_id=handle.id))
    [far] = eventually(lambda: receiver.got("/all", task_id=handle.id))
    assert near["data"]["draft"] == "Dear Ms Secret"
    assert "Secret" not in str(far)
    assert far["data"]["withheld"] == "pii data may not go to region us"
    cluster.client.approve(near["data"]["question_id"])
    assert handle.result(60) == "Dear Ms Secret"


def test_a_delivery_outlasts_refusals_and_a_crash(cluster, receiver):
    receiver.status = 503
    task = cluster.run("echo", {})
    postponed = "SELECT 1 FROM tierline.deliveries WHERE task_id = %s AND problem IS NOT NULL"
    eventually(lambda: cluster.sql(postponed, task["id"]))
    cluster.kill("runner")
    assert "deliveries are being retried (it answered 503)" in cluster.cli("doctor").stdout
    receiver.status = 200
    cluster.start("runner", "worker")
    eventually(lambda: not cluster.sql("SELECT 1 FROM tierline.deliveries"))
    tries = receiver.got("/all", task_id=task["id"])
    assert [message["status"] for message in tries].count(200) == 1
    assert len({message["id"] for message in tries}) == 1
