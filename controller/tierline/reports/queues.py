"""What waits and runs at this moment."""

from tierline.config.model import Config
from tierline.db.broker import BROKER_ERRORS, Broker
from tierline.db.queries import Queries, Row

MOST_QUEUED = 100_000
IN_FLIGHT = """
    SELECT tier, count(*), coalesce(sum(admitted_tokens), 0) AS tokens
    FROM tierline.attempts WHERE state = 'open' AND tier IS NOT NULL GROUP BY 1
"""
FAILING = "SELECT tier, 1 AS count FROM tierline.tier_health WHERE probe_at IS NOT NULL"


def task_queues(database: Queries, tenant: str | None) -> list[Row]:
    """By workflow. Only the first MOST_QUEUED of the queue are counted."""
    own = "tenant = :tenant" if tenant else "true"
    return database.rows(
        f"""
        SELECT workflow, count(*) FILTER (WHERE state = 'queued') AS queued,
               count(*) FILTER (WHERE state = 'running') AS running,
               extract(epoch FROM now() - min(due_at))::float * 1000 AS longest_wait_ms
        FROM ((SELECT workflow, state, least(due_at, now()) AS due_at FROM tierline.tasks
               WHERE state = 'queued' AND {own} ORDER BY queue_rank LIMIT :most)
              UNION ALL
              SELECT workflow, state, NULL FROM tierline.tasks WHERE state = 'running' AND {own}) t
        GROUP BY 1 ORDER BY 1
        """,
        tenant=tenant,
        most=MOST_QUEUED,
    )


def tier_queues(database: Queries, broker: Broker, config: Config) -> list[Row]:
    """Over all tenants. `workers` is None for a remote tier, and while Redis is away."""
    in_flight = {row["tier"]: row for row in database.rows(IN_FLIGHT)}
    failing = {row["tier"] for row in database.rows(FAILING)}
    pooled = [name for name, tier in config.tiers.items() if tier.has_workers]
    try:
        workers = {name: len(broker.pool(name)) for name in pooled}
    except BROKER_ERRORS:
        workers = {}

    def state(name: str) -> str:
        if name in pooled and not workers.get(name):
            return "No worker" if name in workers else "Redis is away"
        return "Failing" if name in failing else "Ready"

    return [
        {
            "tier": name,
            "state": state(name),
            "depth": in_flight[name]["count"] if name in in_flight else 0,
            "tokens_in_flight": int(in_flight[name]["tokens"]) if name in in_flight else 0,
            "workers": workers.get(name),
        }
        for name in config.tiers
    ]
