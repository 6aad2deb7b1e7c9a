"""Own hardware: how many instances there are, and posting each day's bill."""

from collections.abc import Collection
from datetime import date, datetime

from tierline.base.errors import InvalidRequest, suggest
from tierline.config.model import Config
from tierline.config.prices import by_the_hour
from tierline.db.database import Database, record
from tierline.db.queries import Row

# How far back a day is posted again when a charge for it comes late.
_RECHECK_DAYS = 100


def adopt_machines(database: Database, config: Config) -> None:
    machines = [
        {
            "name": name,
            "rates": [
                {"from": price.first_day, "usd_per_hour": price.usd_per_hour}
                for price in by_the_hour(machine.price)
            ],
            "is_shared": name in config.machines or not config.tiers[name].has_workers,
            "configured_instances": machine.instances,
        }
        for name, machine in config.all_machines().items()
    ]
    database.call("adopt_machines", machines=record(machines))


def note_workers(database: Database, machine: str, worker_ids: Collection[str]) -> None:
    """A worker that is seen again was alive in between, whoever was watching."""
    database.rows(
        """
        INSERT INTO tierline.machine_workers (machine, worker_id)
        SELECT :machine, unnest(CAST(:ids AS text[]))
        ON CONFLICT (machine, worker_id) DO UPDATE SET last_seen_at = now()
        """,
        machine=machine,
        ids=sorted(worker_ids),
    )


def scale_machine(
    database: Database, config: Config, name: str, instances: int, since: datetime | None
) -> list[Row]:
    """Returns the later changes that still stand."""
    machines = config.all_machines()
    if name not in machines:
        raise InvalidRequest(f"there is no machine '{name}'; {suggest(name, machines)}")
    if name in config.tiers and config.tiers[name].is_billed_by_worker:
        raise InvalidRequest(f"'{name}' is billed for its live model workers; start or stop those")
    if not database.value("SELECT 1 FROM tierline.machines WHERE name = :name", name=name):
        raise InvalidRequest(f"'{name}' is not in force yet; restart Tierline on this config")
    database.rows(
        "SELECT tierline.scale_machine(:name, :instances, coalesce(:since, now()))",
        name=name,
        instances=instances,
        since=since,
    )
    later = "SELECT * FROM tierline.machine_scale WHERE machine = :name AND since > :since"
    return database.rows(f"{later} ORDER BY since", name=name, since=since)


def reprice_days(database: Database, since: date) -> None:
    """The next posting brings them to today's config, by the difference."""
    database.rows(
        "UPDATE tierline.machine_days SET is_complete = false WHERE day >= :since", since=since
    )


def days_at_other_prices(database: Database) -> list[Row]:
    """By machine, the first day of an open month that was posted at a price it no longer has."""
    return database.rows(
        """
        SELECT machine, min(day) AS day
        FROM tierline.machine_days JOIN tierline.machines ON name = machine, tierline.settings
        WHERE usd_per_hour <> tierline.rate_on(rates, day) AND instance_hours > 0
          AND day >= coalesce(closed_through + interval '1 month', '-infinity')
        GROUP BY machine ORDER BY machine
        """
    )


def post_hardware(database: Database, last_day: date) -> list[tuple[str, date]]:
    """Posts every machine's days up to this one, as far as they have run. Returns which it did."""
    due = database.rows(
        f"SELECT * FROM tierline.machine_days_due(:day - {_RECHECK_DAYS}, :day)", day=last_day
    )
    for row in due:
        database.call("post_machine_day", **row)
    return [(row["machine"], row["day"]) for row in due]


def local_today(database: Database, *, ago_s: float = 0) -> date:
    """By the database's clock and zone, which are the books'."""
    today: date = database.value(
        "SELECT ((now() - make_interval(secs => :ago_s)) AT TIME ZONE tierline.timezone())::date",
        ago_s=ago_s,
    )
    return today
