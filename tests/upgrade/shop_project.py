"""The scripted models of the project in shop/, and the run that made it.

Commit 3d8d03b, at revision 0002, wrote all of that folder but shop.py. In a checkout of it:

    PYTHONPATH=. .venv/bin/python -P PATH/TO/THIS/shop_project.py
"""

import json
import lzma
import re
import shutil
import socket
import subprocess
import tempfile
from datetime import UTC, datetime
from itertools import count, product
from pathlib import Path

from tests.support.cluster import Cluster, eventually, throwaway_servers
from tests.support.learning_rig import LEARNED
from tests.support.model_server import Answer, ModelServer, last_text
from tests.upgrade.dumps import figures_of, postgres_tool

SHOP = Path(__file__).parent / "shop"
ADDRESS = "http://127.0.0.1:1/v1"
_THINGS = ("lamp", "desk", "kettle", "coat", "phone", "chair", "book", "rug", "fan", "bed")
_WORDINGS = ("I was charged twice for {} {}", "The courier lost my {} {}")


def topic_of(text):
    return "billing" if "charged" in text else "delivery"


def respond(request):
    if "is_urgent" in json.dumps(request.get("response_format")):
        return '{"number": 7}'
    if "response_format" in request:
        return Answer(json.dumps({"value": topic_of(last_text(request))}), logprob=-0.01)
    if request.get("tools") and request["messages"][-1]["role"] == "user":
        return Answer(calls=[("find_order", {"number": 7})])
    return "It is on its way."


def command(cluster, *arguments):
    done = cluster.cli(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def submit_waiting(cluster):
    return cluster.client.submit("reply", "Where is order 7?", key="waiting", tenant="acme")


def certificates(cluster):
    floors = json.loads(command(cluster, "policy", "status", "--json"))["floors"]
    return [floor["certificate"] for floor in floors]


def closed_month(url):
    figures = figures_of(url)
    names = ("closed_periods", "closed_unit_costs", "chargeback")
    return {name: [row for row in figures[name] if row.get("closed", True)] for name in names}


def _make(servers, folder, models):
    cheap_price = {"input_usd_per_mtok": "0.1", "output_usd_per_mtok": "0.4"}
    config = {
        "workflows": ["shop"],
        "tiers": {
            "learned": LEARNED,
            "cheap": models.tier(model="cheap", price=cheap_price, params={"temperature": 0}),
            "strong": models.tier(model="strong"),
        },
        "budgets": [{"per": "month", "usd": 50}],
    }
    floor = {"min_accuracy": 0.7, "audit": {"share": 0}}
    rules = [
        {"when": {"step": "topic"}, "route": ["learned", "strong"], "floor": floor},
        {"when": {"step": "desk"}, "route": ["cheap", "strong"], "floor": floor},
        {"route": ["cheap", "strong"]},
    ]
    with Cluster(servers, folder, config, rules, {"shop.py": SHOP / "shop.py"}) as cluster:
        _certify(cluster)
        submit_waiting(cluster)
        eventually(lambda: cluster.sql("SELECT FROM tierline.tasks WHERE state = 'waiting'"))
        command(cluster, "close", f"{datetime.now(UTC):%Y-%m}", "--early")
        stood = {
            "certificates": certificates(cluster),
            "closed_month": closed_month(cluster.database_url),
        }
    dump = subprocess.check_output([postgres_tool("pg_dump"), "-O", "-x", cluster.database_url])
    dump = re.sub(r"(?m)^(\\(un)?restrict |SET transaction_t|-- Dumped ).*\n", "", dump.decode())
    dump = dump.replace(str(folder), "/project")
    dump = re.sub(rf"\b[\w.-]{{1,40}}@{re.escape(socket.gethostname())}", "someone@somewhere", dump)
    # The learned versions hold the same embeddings, too far apart for gzip to see.
    (SHOP / "database.sql.xz").write_bytes(lzma.compress(dump.encode()))
    (SHOP / "stood.json").write_text(json.dumps(stood, indent=1) + "\n")
    config_text = (folder / "tierline.yaml").read_text()
    (SHOP / "tierline.yaml").write_text(config_text.replace(models.base_url, ADDRESS))
    shutil.copy(folder / "policy.yaml", SHOP)


def _certify(cluster):
    is_learning = """
        SELECT count(*) FROM tierline.learners l
        WHERE seen_change < (SELECT max(change) FROM tierline.examples WHERE learner_id = l.id)
    """
    for batch in count():
        if cluster.value("SELECT count(certificate_id) FROM tierline.setups") == 2:
            return
        assert batch < 8, command(cluster, "policy", "status")
        for thing, wording in product(_THINGS, _WORDINGS):
            text = wording.format(thing, batch)
            task_id = cluster.run("sort", text, tenant="acme")["id"]
            for step in ("topic", "desk"):
                label = {"step": step, "label": topic_of(text), "source": "census"}
                cluster.client.record_outcome(task_id, **label)
        eventually(lambda: not cluster.value(is_learning))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        throwaway_servers(Path(scratch) / ".tierline") as servers,
        ModelServer(respond) as models,
    ):
        _make(servers, Path(scratch).resolve(), models)
