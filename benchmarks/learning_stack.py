"""Banking77 under a floor through the whole stack, beside all-frontier.

    python -m benchmarks.learning_stack FOLDER

FOLDER is as for benchmarks.learning. Tasks and labels go through the HTTP API, to a Celery runner
and a MiniLM worker. The frontier is a loopback server that gives GPT-4's recorded answers at
once; its tokens (a quarter of the characters) and all prices are assumptions.
"""

import argparse
import json
import random
import tempfile
import time
from decimal import Decimal
from pathlib import Path
from statistics import mean

from benchmarks.banking77 import WORKFLOW, read_rows
from benchmarks.learning import FLOOR, examples_config
from tests.support.cluster import Cluster, eventually, throwaway_servers
from tests.support.learning_rig import LEARNED
from tests.support.model_server import ModelServer, last_text

AT_ONCE = 20
LABEL_DELAY_TASKS = 60
_UNFINISHED = "SELECT count(*) FROM tierline.tasks WHERE finished_at IS NULL"
_BY_TASK = """
    SELECT outcome = 'resolved' AS is_right,
           (SELECT count(*) FROM finance.charges WHERE task_id = t.task_id AND tier = 'frontier')
               AS calls
    FROM finance.tasks t ORDER BY key
"""


def run_stream(cluster, rows, has_labels):
    """A label comes 60 to 80 tasks after its own."""
    for start in range(0, len(rows), AT_ONCE):
        for index, row in enumerate(rows[start : start + AT_ONCE], start):
            ticket = {"text": row["text"], "gold": row["gold"]}
            cluster.client.submit("classify", ticket, key=f"{index:05}")
        first = start - LABEL_DELAY_TASKS
        for index in range(max(first, 0), max(first + AT_ONCE, 0)) if has_labels else []:
            label = {"step": "classify", "label": rows[index]["gold"], "source": "census"}
            cluster.http.post(
                "/v1/outcomes", json={"key": f"{index:05}"} | label
            ).raise_for_status()
        eventually(lambda: not cluster.value(_UNFINISHED))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    data = parser.parse_args().folder.resolve()
    rows = read_rows(data / "test.csv")
    rows = random.Random(0).sample(rows, len(rows))
    recorded = {row["text"]: json.dumps({"value": row["gpt4"]}) for row in rows}
    files = {"banking.py": WORKFLOW, "categories.json": data / "categories.json"}
    third = len(rows) - len(rows) // 3
    with (
        tempfile.TemporaryDirectory() as scratch,
        throwaway_servers(Path(scratch, "state")) as servers,
    ):
        for name, rule in (("floor", FLOOR), ("all-frontier", {})):
            folder = Path(scratch, name)
            folder.mkdir()
            with ModelServer(lambda request: recorded[last_text(request)]) as server:
                tiers = ({"learned": LEARNED} if rule else {}) | {"frontier": server.tier()}
                config = {
                    "workflows": ["banking"],
                    "tiers": tiers,
                    "learning": examples_config(data),
                }
                rules = [{"route": list(tiers), "repairs": 0} | rule]
                with Cluster(servers, folder, config, rules, files) as cluster:
                    started_s = time.monotonic()
                    run_stream(cluster, rows, has_labels=bool(rule))
                    elapsed_s = time.monotonic() - started_s
                    cluster.assert_books_balance()
                    total = json.loads(cluster.cli("report", "--json").stdout)["total"]
                    late = cluster.sql(_BY_TASK)[third:]
                    late_usd = cluster.value(
                        "SELECT sum(cost_usd) / count(*) FILTER (WHERE outcome = 'resolved') "
                        "FROM finance.tasks WHERE key >= %s",
                        f"{third:05}",
                    )
                    status = cluster.cli("policy", "status").stdout if rule else ""
            print(
                f"{name}: {total['resolved']} of {total['tasks']} resolved in {elapsed_s:.0f} s, "
                f"{len(server.requests)} frontier calls (the server's tally: "
                f"${server.tally_usd.normalize():f}), cost ${Decimal(total['cost_usd']):.6f}, "
                f"${Decimal(total['cost_per_resolved_usd']):.6f} for each resolved, "
                f"${Decimal(total['loaded_cost_per_resolved_usd']):.6f} with idle hardware; "
                f"last third {mean(task['is_right'] for task in late):.2%} right with "
                f"{mean(task['calls'] for task in late):.2%} of calls, ${late_usd:.6f} for each "
                f"resolved\n{status}",
                flush=True,
            )


if __name__ == "__main__":
    main()
