"""Whether tasks can run right now."""

from tierline.base.errors import TierlineError
from tierline.config.model import Config
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.tasks.leases import count_live_runners


def find_obstacles(config: Config, database: Database, broker: Broker) -> list[str]:
    obstacles = []
    try:
        if not count_live_runners(database):
            obstacles.append("no runner is alive; start one with `tierline worker`")
    except TierlineError as error:
        obstacles.append(str(error))
    try:
        broker.ping()
        for name, tier in config.tiers.items():
            if tier.has_workers and not broker.pool(name):
                obstacles.append(
                    f"tier '{name}' has no model worker; "
                    f"start one with `tierline worker --tier {name}`"
                )
    except TierlineError as error:
        obstacles.append(str(error))
    return obstacles
