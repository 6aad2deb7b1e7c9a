"""Times every page of the dashboard over HTTP, with a million tasks and with a thousand.

    python -m benchmarks.dashboard [--tasks N] [--keep FOLDER] [--only PATH...]

The tasks are synthetic (see `dashboard_data`): 30 days of 20 tenants and 5 features, with one or
two model steps each. A tenth as many again are queued, and 3 in 1,000 wait for a person. No runner
is started, so they stay so. Nothing learns, so the pages of floors and labels are empty.
A time runs from the request to the last byte of the HTML. /curve answers before its curve is
worked out, and that work would slow the other pages, so it goes last.
"""

import argparse
import html
import json
import os
import re
import signal
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import date, timedelta
from pathlib import Path
from urllib.parse import urlencode

import httpx2
import psycopg

from benchmarks.dashboard_data import TENANT, load_month
from tests.support.cluster import (
    KEY,
    TIERLINE,
    clean_environment,
    eventually,
    free_port,
    throwaway_servers,
)
from tierline.dashboard.pages import SECTIONS
from tierline.local.servers import PrivateServers

PAGES = [page for pages in SECTIONS.values() for page in pages]
FEW_TASKS = 1000
LIMIT_S = 1


def loaded(servers, folder, tasks):
    note = folder / "loaded.json"
    if not note.exists():
        folder.mkdir(exist_ok=True)
        database, task_id = load_month(servers, folder, tasks)
        with psycopg.connect(servers.database_url, autocommit=True) as connection:
            connection.execute(f"ALTER DATABASE {database} RENAME TO month_{tasks}")
        note.write_text(json.dumps({"database": f"month_{tasks}", "task_id": task_id}))
    return json.loads(note.read_text())


def drop_unfinished_loads(servers):
    with psycopg.connect(servers.database_url, autocommit=True) as connection:
        names = connection.execute("SELECT datname FROM pg_database WHERE datname ~ '^test_'")
        for [name] in names.fetchall():
            connection.execute(f"DROP DATABASE {name}")


@contextmanager
def dashboard_of(servers, folder, database):
    port = free_port()
    env = clean_environment(
        TIERLINE_DATABASE_URL=f"{servers.database_url.rpartition('/')[0]}/{database}",
        TIERLINE_BROKER_URL=servers.broker_url,
        TIERLINE_ADMIN_KEY=KEY,
        PYTHONPATH=str(Path(__file__).parent.parent),
    )
    headers = {"Authorization": f"Bearer {KEY}"}
    with (
        (folder / "api.log").open("w") as log,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120) as http,
    ):
        command = [*TIERLINE, "serve", "--port", str(port)]
        api = subprocess.Popen(
            command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
        )

        def answers():
            assert api.poll() is None, (folder / "api.log").read_text()
            with suppress(httpx2.TransportError):
                return http.get("/sign-in")

        try:
            eventually(answers)
            yield http
        finally:
            with suppress(ProcessLookupError):
                os.killpg(api.pid, signal.SIGKILL)
            api.wait()


def queries_of(page, task_id):
    """None; a tenant, feature, step or day; each choice of a list; searches that hit and miss."""
    yield {}
    for each in page.filters:
        values = each.choices[1:]
        if each.kind == "search":
            values = ["old-500", "no-such-task", task_id]
        elif each.name in ("tenant", "feature"):
            values = [TENANT if each.name == "tenant" else "feature-3", "nobody"]
        elif each.name == "step":
            values = ["step-1"]
        elif each.name == "until":
            values = [str(date.today() - timedelta(days=20))]
        yield from ({each.name: value} for value in values)


def requests_to(http, task_id):
    """By label, a URL. A page with a parameter is reached by a link from the one it is under."""
    urls = {}
    for page in sorted(PAGES, key=lambda page: page.path == "/curve"):
        path = page.path
        if "{" in path:
            pattern = re.sub(r"\{.*?\}", '[^"?#]+', path)
            if not (link := re.search(f'href="({pattern})', http.get(page.under).text)):
                print(f"Not timed, since {page.under} has no link to one: {path}")
                continue
            path = html.unescape(link[1])
        for query in queries_of(page, task_id):
            tail = f"?{urlencode(query)}" if query else ""
            urls[page.path + tail.replace(task_id, "ID")] = path + tail
        if re.fullmatch(r"/tasks/\{\w+\}", page.path):
            urls[f"{page.path}, one that really ran"] = f"/tasks/{task_id}"
    return urls


def timed_s(http, url):
    started_s = time.perf_counter()
    response = http.get(url, follow_redirects=True)
    assert response.status_code == 200, f"{url} answered {response.status_code}"
    return time.perf_counter() - started_s


def compare(sites, only, rounds):
    """`sites` is the small one and the large, each a client and its URLs."""
    print(f"{'Seconds, median of ' + str(rounds):44}   few   many  slowest  ratio")
    medians_s = {}
    for label in sites[0][1]:
        if label not in sites[1][1] or not label.startswith(tuple(only)):
            continue
        turns = [[timed_s(http, urls[label]) for http, urls in sites] for _ in range(rounds)]
        few_s, medians_s[label] = map(statistics.median, zip(*turns, strict=True))
        print(
            f"{label:44} {few_s:5.2f}  {medians_s[label]:5.2f}    {max(t[1] for t in turns):5.2f}"
            f"  {medians_s[label] / few_s:5.1f}",
            flush=True,
        )
    over = [label for label, median_s in medians_s.items() if median_s >= LIMIT_S]
    print(f"{len(medians_s) - len(over)} of {len(medians_s)} are under {LIMIT_S} s.", *over)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the data for the next run")
    parser.add_argument("--only", nargs="+", default=["/"], help="time only URLs that start so")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with ExitStack() as stack:
        root = (given.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        root.mkdir(parents=True, exist_ok=True)
        start = PrivateServers if given.keep else throwaway_servers
        servers = stack.enter_context(start(root / ".tierline"))
        drop_unfinished_loads(servers)
        sites = []
        for tasks in (FEW_TASKS, given.tasks):
            data = loaded(servers, folder := root / str(tasks), tasks)
            http = stack.enter_context(dashboard_of(servers, folder, data["database"]))
            sites.append((http, requests_to(http, data["task_id"])))
        print(f"Few is {FEW_TASKS:,} finished tasks, and many {given.tasks:,}.")
        compare(sites, given.only, given.rounds)


if __name__ == "__main__":
    main()
