"""What `GET /healthz` says. It needs no key, so it names no server's address."""

import logging

from tierline.base.errors import Unavailable
from tierline.config.model import Config
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.tasks.health import find_obstacles

log = logging.getLogger(__name__)


def public_obstacles(config: Config, database: Database, broker: Broker) -> list[str]:
    def without_address(obstacle: str) -> str:
        for name, server in (("Postgres", database.address), ("Redis", broker.address)):
            if f"{name} at {server}" in obstacle:
                log.warning("%s", obstacle)
                return f"cannot reach {name}; see the API's log, or run `tierline doctor`"
        return obstacle

    if config.workflows:
        return [without_address(each) for each in find_obstacles(config, database, broker)]
    # Taking in traces needs no runner and no broker.
    try:
        database.value("SELECT 1")
    except Unavailable as error:
        return [without_address(str(error))]
    return []
