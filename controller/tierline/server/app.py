"""The API and the dashboard on one port, behind one limit on the rate of requests."""

from fastapi import FastAPI

from tierline.api.app import create_api
from tierline.auth.keys import Keyring
from tierline.dashboard.app import Dashboard
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.project.project import Project
from tierline.server.throttle import Throttle


def create_app(project: Project, database: Database, broker: Broker, admin_key: str) -> FastAPI:
    keyring = Keyring(database, admin_key)
    app = create_api(project, database, broker, keyring)
    app.add_middleware(
        Dashboard, project=project, database=database, broker=broker, keyring=keyring
    )
    app.add_middleware(Throttle, requests_per_s=project.config.limits.requests_per_second)
    return app
