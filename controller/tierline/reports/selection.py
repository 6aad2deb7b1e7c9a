"""Which rows a report covers, and how it groups them."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Self

from tierline.base.durations import last_day_of
from tierline.base.errors import InvalidRequest

GROUP = ("tenant", "feature", "workflow", "policy_version")
# A week is named by its Monday.
PERIODS = {
    "day": "{}",
    "week": "date_trunc('week', {}::timestamp)::date",
    "month": "to_char({}, 'YYYY-MM')",
    "quarter": "to_char({}, 'YYYY-\"Q\"Q')",
}


@dataclass(frozen=True)
class Selection:
    by: Sequence[str] = ()
    """With none, every dimension of the report's relation."""
    since: date | None = None
    until: date | None = None
    only: Mapping[str, str] = field(default_factory=dict)
    currency: str | None = None
    """Adds each amount in this currency, at the rate of the month that it falls in."""
    baseline: str | None = None
    """For savings, in place of the config's tier."""

    def __post_init__(self) -> None:
        if self.since and self.until and self.since > self.until:
            raise InvalidRequest(f"{self.since} is after {self.until}; swap --since and --until")
        if self.currency is not None and not re.fullmatch("[A-Z]{3}", self.currency):
            raise InvalidRequest(
                f"'{self.currency}' is not a currency's code; write one such as EUR"
            )

    @property
    def local_suffix(self) -> str | None:
        """Stands for `_usd` in the names of converted amounts. None if there are none."""
        return None if self.currency in (None, "USD") else f"_{self.currency}".lower()

    @property
    def parameters(self) -> dict[str, Any]:
        """Of a query that has `condition`."""
        return {"since": self.since, "until": self.until, "currency": self.currency, **self.only}

    def condition(self) -> str:
        conditions = [f"{name} = :{name}" for name in self.only]
        conditions += ["day >= :since"] if self.since else []
        return " AND ".join([*conditions, "day <= :until" if self.until else "true"])

    def within(self, dimensions: Container[str]) -> Self:
        """Without the filters on any other."""
        return replace(self, only={k: v for k, v in self.only.items() if k in dimensions})

    def in_whole_months(self) -> Self:
        since, until = self.since, self.until
        return replace(
            self, since=since and since.replace(day=1), until=until and last_day_of(until)
        )
