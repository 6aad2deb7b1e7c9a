"""A project that a release made and ran opens, and goes on. shop_project.py made it."""

import json
import lzma

import yaml

from tests.support.cluster import Cluster, eventually
from tests.support.model_server import ModelServer
from tests.upgrade.dumps import load
from tests.upgrade.shop_project import (
    ADDRESS,
    SHOP,
    certificates,
    closed_month,
    command,
    respond,
    submit_waiting,
)

STILL_LEARNING = "SELECT FROM tierline.learners WHERE seen_change = 0 OR problem IS NOT NULL"


def test_its_waiting_task_ends_its_floors_stand_and_its_closed_month_stays(
    shared_servers, tmp_path
):
    stood = json.loads((SHOP / "stood.json").read_text())
    url = load(shared_servers, lzma.decompress((SHOP / "database.sql.xz").read_bytes()).decode())
    with ModelServer(respond) as models:
        config = (SHOP / "tierline.yaml").read_text().replace(ADDRESS, models.base_url)
        files = {"tierline.yaml": config} | {n: SHOP / n for n in ("policy.yaml", "shop.py")}
        cluster = Cluster(shared_servers, tmp_path, yaml.safe_load(config), files=files)
        cluster.database_url = cluster.env["TIERLINE_DATABASE_URL"] = url
        command(cluster, "migrate")
        waiting_id = cluster.value("SELECT id::text FROM tierline.tasks WHERE state = 'waiting'")
        # So that the trainer looks at every certificate again.
        cluster.sql("UPDATE tierline.learners SET seen_change = 0, busy_until = 'epoch'")
        with cluster:
            assert submit_waiting(cluster).id == waiting_id
            [question] = cluster.client.questions()
            cluster.client.approve(question["id"])
            assert cluster.client.task(waiting_id).result(90) == "It is on its way."
            # Only the step after the question; the others were replayed.
            assert len(models.requests) == 1

            eventually(lambda: not cluster.sql(STILL_LEARNING))
            task = cluster.run("sort", "I was charged twice for lamp 9", tenant="acme")
            assert task["output"] == ["billing", "billing"]
            assert [charge["tier"] for charge in cluster.charges(task["id"])] == [
                "learned",
                "cheap",
            ]
            used = "SELECT decision FROM tierline.steps WHERE task_id = %s"
            under = {step["decision"]["certificate"] for step in cluster.sql(used, task["id"])}
            assert under == {certificate["id"] for certificate in stood["certificates"]}
            assert list(map(lasting, certificates(cluster))) == [
                *map(lasting, stood["certificates"])
            ]

            assert cluster.value("SELECT count(*) FROM tierline.policy_activations") == 1
            cluster.assert_books_balance()
            for name, rows in closed_month(url).items():
                columns = stood["closed_month"][name][0]
                assert [{c: row[c] for c in columns} for row in rows] == stood["closed_month"][name]


def lasting(certificate):
    return [certificate[key] for key in ("id", "state", "version", "threshold", "results")]
