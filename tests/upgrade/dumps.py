"""The kept dumps, one for each released revision, and the finance figures that they held."""

import gzip
import json
import subprocess
from collections import Counter
from pathlib import Path

import psycopg

from tests.support.cluster import new_database
from tierline.local import programs

RELEASES = Path(__file__).parent / "releases"
REVISIONS = sorted(path.name[:4] for path in RELEASES.glob("*.sql.gz"))
# All that depends on the clock: two columns, the months since, and unfinished tasks' times.
_OF_TODAY = "'forecast_usd' - 'remaining_today_usd'"
_TIMED = ("task_latency", "latency_breaches")
_ENDED = "task_id IN (SELECT task_id FROM finance.tasks WHERE finished_at IS NOT NULL)"


def postgres_tool(name):
    return programs.find(programs.POSTGRES).with_name(name)


def dump_of(revision):
    return gzip.decompress((RELEASES / f"{revision}.sql.gz").read_bytes()).decode()


def recorded_figures(revision):
    return json.loads(gzip.decompress((RELEASES / f"{revision}.figures.json.gz").read_bytes()))


def load(servers, dump):
    """The URL of a new database that holds it."""
    url = new_database(servers)
    psql = [postgres_tool("psql"), "-X", "-1", "-v", "ON_ERROR_STOP=1", "-f", "-", url]
    done = subprocess.run(psql, input=dump.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return url


def figures_of(url):
    """Every row of every finance relation. Numbers are text, so that no digit is lost."""
    figures = {}
    with psycopg.connect(url) as connection:
        connection.execute("SET timezone = 'UTC'; SET jit = off")
        names = "SELECT table_name FROM information_schema.tables WHERE table_schema = 'finance'"
        for [name] in connection.execute(names):
            query = f"""
                SELECT (to_jsonb(r) - {_OF_TODAY})::text FROM finance.{name} r
                WHERE {_ENDED if name in _TIMED else "true"} ORDER BY 1
            """
            figures[name] = [
                json.loads(row, parse_float=str) for [row] in connection.execute(query)
            ]
    return figures


def assert_same_figures(url, recorded):
    """A later release may add relations and columns."""
    found = figures_of(url)
    last_month = max(row["period"] for row in recorded["budgets"])
    found["budgets"] = [row for row in found["budgets"] if row["period"] <= last_month]
    for name, rows in recorded.items():
        columns = sorted(rows[0])
        assert _counted(found[name], columns) == _counted(rows, columns), f"finance.{name}"


def _counted(rows, columns):
    return Counter(json.dumps({name: row[name] for name in columns}) for row in rows)
