"""Exits with 0 if this container's own process is well, and otherwise says what is wrong.

Usage: healthcheck.py api | runner | tier NAME

A worker is well while its heartbeat arrives. Its name ends in its hostname, which is how it is
told from its peers.
"""

import os
import socket
import sys

THIS_HOST = f"@{socket.gethostname()}"


def api_problem() -> str | None:
    """Any answer will do: a 503 is about the workers, and restarting the API would not help."""
    from http.client import HTTPConnection
    from urllib.parse import urlsplit

    api = HTTPConnection(urlsplit(os.environ["TIERLINE_URL"]).netloc, timeout=5)
    # Not /healthz, which is slow while Postgres is away.
    api.request("GET", "/v1/tasks")
    status = api.getresponse().status
    return None if status == 401 else f"the API answered {status} to a request with no key"


def runner_problem() -> str | None:
    from tierline.db.connections import connect

    with connect(os.environ["TIERLINE_DATABASE_URL"]) as database:
        alive = database.rows("SELECT name FROM tierline.runners WHERE expires_at > now()")
    if any(runner["name"].endswith(THIS_HOST) for runner in alive):
        return None
    return f"no runner{THIS_HOST} has renewed its lease; see this container's log"


def model_worker_problem(tier: str) -> str | None:
    from tierline.db.broker import Broker

    pool = Broker(os.environ["TIERLINE_BROKER_URL"]).pool(tier)
    if any(worker.endswith(THIS_HOST) for worker in pool):
        return None
    return f"no worker{THIS_HOST} is in the pool of '{tier}'; see this container's log"


def problem(arguments: list[str]) -> str | None:
    try:
        match arguments:
            case ["api"]:
                return api_problem()
            case ["runner"]:
                return runner_problem()
            case ["tier", name]:
                return model_worker_problem(name)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "usage: healthcheck.py api | runner | tier NAME"


if __name__ == "__main__":
    sys.exit(problem(sys.argv[1:]))
