"""What the commands that read the books share: the database, and options' values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from tierline.base.durations import last_day_of, to_seconds
from tierline.base.errors import InvalidRequest
from tierline.cli.options import together
from tierline.config import environment
from tierline.db.connections import connect
from tierline.db.queries import Queries
from tierline.db.revisions import require_current_schema
from tierline.reports.selection import Selection


def filter_option(name: str) -> Callable[[Any], Any]:
    return click.option(f"--{name.replace('_', '-')}", metavar="NAME", help="Only this one.")


class _Date(click.DateTime):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        moment = super().convert(value, param, ctx)
        if not 1970 <= moment.year < 3000:
            self.fail(f"{value} reads as the year {moment.year}; check it", param, ctx)
        return moment.date()


MONTH = _Date(["%Y-%m"])
DAY = _Date(["%Y-%m-%d"])
_FILTERS = ("tenant", "feature", "workflow", "policy_version", "step", "tier", "model")
period_options = together(
    click.option("--month", type=MONTH, metavar="YYYY-MM", help="One month."),
    click.option("--since", type=DAY, metavar="YYYY-MM-DD", help="The first day."),
    click.option("--until", type=DAY, metavar="YYYY-MM-DD", help="The last day."),
)
selection_options = together(
    click.option(
        "--by",
        metavar="NAMES",
        help="Group by these, with commas between: day, week, month, quarter, tenant, feature, "
        "workflow, policy_version, step, tier, tier_fingerprint, model, provider, kind, purpose, "
        "machine, hop.",
    ),
    period_options,
    *map(filter_option, _FILTERS),
    click.option("--currency", metavar="CODE", help="Also in this currency, at imported rates."),
    click.option("--baseline", metavar="TIER", help="Estimate savings against this tier."),
)


def read_selection(flags: dict[str, Any]) -> Selection:
    """A flag that the command lacks counts as left out."""
    given = {name: value for name, value in flags.items() if value is not None}
    month, since, until = (given.get(name) for name in ("month", "since", "until"))
    if month and (since or until):
        raise InvalidRequest("give either --month, or --since and --until")
    names = (name.strip().lower() for name in given.get("by", "").split(","))
    return Selection(
        tuple(dict.fromkeys(filter(None, names))),
        month or since,
        last_day_of(month) if month else until,
        {name: given[name] for name in _FILTERS if name in given},
        given.get("currency") and given["currency"].upper(),
        given.get("baseline"),
    )


def read_seconds(option: str, written: str) -> float:
    try:
        return to_seconds(written)
    except ValueError as error:
        raise InvalidRequest(f"{option}: {error}") from None


@contextmanager
def read_only_database() -> Iterator[Queries]:
    """As of one moment, once its schema is known to be this release's."""
    url = environment.setting(environment.DATABASE_URL)
    with connect(url) as session, session.snapshot() as database:
        require_current_schema(database)
        yield database
