"""Moves what has happened into the counters. Any number of processes may do it at once."""

from tierline.db.broker import Broker
from tierline.db.database import Database, record
from tierline.project.project import Project

OTHER = "other"
FIRST_TOKEN_BOUNDS_S = [0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 20, 60, 120]
_OBSERVATIONS_AT_ONCE = 5000


class Labels:
    """Every value that a label may take."""

    def __init__(self, project: Project) -> None:
        self.workflows = [*dict.fromkeys([*project.catalog.versions(), OTHER])]
        self.tiers = [*dict.fromkeys([*project.config.tiers, OTHER])]
        self.payees = [*dict.fromkeys([*self.tiers, "none"])]
        """Tiers, and one for the charges of tools and people."""
        self.pools = list(project.config.worker_tiers)


def count_observations(database: Database, labels: Labels) -> bool:
    """Counts one batch. Returns whether more may be left."""
    counted = database.call(
        "count_observations",
        most=_OBSERVATIONS_AT_ONCE,
        workflows=labels.workflows,
        tiers=labels.tiers,
        bounds_s=list(map(float, FIRST_TOKEN_BOUNDS_S)),
    )
    return bool(counted == _OBSERVATIONS_AT_ONCE)


def keep_starts(database: Database, broker: Broker) -> None:
    """Redis may be emptied, and a counter must not fall."""
    epoch, starts = broker.starts()
    database.rows(
        """
        INSERT INTO tierline.worker_starts AS kept
        SELECT :epoch, key, CAST(value AS bigint) FROM jsonb_each_text(:starts)
        EXCEPT SELECT * FROM tierline.worker_starts ORDER BY 2
        ON CONFLICT (epoch, tier) DO UPDATE SET starts = greatest(kept.starts, excluded.starts)
        """,
        epoch=epoch,
        starts=record(starts),
    )
