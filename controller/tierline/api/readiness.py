"""What `GET /healthz` says. It needs no key, so it names no server's address."""

import logging

from tierline.base.errors import Unavailable
from tierline.config.model import Config
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.tasks.health import find_obstacles

log = logging.getLogger(__name__)


def public_obstacles(config: Config, database: Database, broker: Broker) -> list[str]:
    servers = {"Postgres": database.address, "Redis": broker.address}

    def without_address(obstacle: str) -> str:
        for name, address in servers.items():
            if f"{name} at {address}" in obstacle:
                log.warning("%s", obstacle)
                return f"cannot reach {name}; see the API's log, or run `tierline doctor`"
        return obstacle

    return [without_address(obstacle) for obstacle in _obstacles(config, database, broker)]


def _obstacles(config: Config, database: Database, broker: Broker) -> list[str]:
    if config.workflows:
        return find_obstacles(config, database, broker)
    # Taking in traces needs no runner and no broker.
    try:
        database.value("SELECT 1")
    except Unavailable as error:
        return [str(error)]
    return []
