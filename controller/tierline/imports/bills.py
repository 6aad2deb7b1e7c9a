"""Reads a provider's cost export, and finds the ledger's name for each model in it."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from tierline.batches.rows import plain_name
from tierline.batches.sheet import Column, Problem, TableOptions, read_sheet
from tierline.errors import InvalidRequest, suggest

NO_MODEL = "(no model)"
SMALLEST_USD = Decimal("1e-12")

_DAY = ("usage_date_utc", "start_time", "start_time_iso", "ChargePeriodStart", "usage_date")
_MODEL = ("line_item", "model_permaslug", "model_name", "x_Model", "meter_name", "meter")
_COST = ("cost_usd", "cost_in_usd", "amount_value", "cost_total", "BilledCost")
_CURRENCY = ("amount_currency", "billing_currency", "billing_currency_code")
COLUMNS = (
    Column("day", "moment", [*_DAY, "date", "created_at"], required=True),
    Column("end", "moment", ["end_time", "end_time_iso", "ChargePeriodEnd"]),
    Column("model", "text", [*_MODEL, "x_SkuMeterName", "SkuMeter", "ChargeDescription"]),
    Column("cost", "money", [*_COST, "cost_in_billing_currency", "amount"]),
    Column("currency", "text", _CURRENCY),
)

_MOST_USD = 10**12
# OpenAI's "gpt-4.1, cached input", and Azure's "gpt 4.1 cached Inp glbl Tokens".
_TOKEN_KIND = re.compile(
    r", [\w ]*(input|output)\b.*|([ -](batch|cached|cchd|cd))*[ -](inp|outp|opt|input|output)\b.*",
    re.IGNORECASE,
)
_SNAPSHOT = re.compile(r"[-@_ ](?:(?:20\d\d-?)?(\d\d)-?(\d\d)|latest)$")


@dataclass(frozen=True)
class Bill:
    first_day: date
    last_day: date
    costs_usd: Mapping[tuple[date, str], Decimal]
    """By day, and the provider's name for the model."""
    problems: list[Problem]
    notes: list[str]


def read_bill(path: Path, options: TableOptions, zone: ZoneInfo) -> Bill:
    """Raises InvalidRequest for what is wrong with the whole file."""
    sheet = read_sheet(path, COLUMNS, options, [["model"], ["cost"]])
    problems = list(sheet.problems)
    # Azure gives dollars beside the billing currency, which is then about another column.
    is_in_usd = "usd" in plain_name(sheet.headers["cost"])
    costs_usd: dict[tuple[date, str], Decimal] = defaultdict(Decimal)
    days = set()
    for row in sheet.rows:
        currency = row.values["currency"]
        if currency and currency.upper() not in ("USD", "US$", "$") and not is_in_usd:
            raise InvalidRequest(
                f"{path}:{row.line}: the cost is in {currency!r:.20}, and the ledger in US "
                "dollars; name a column of dollars with --column cost=HEADER"
            )
        try:
            day = _day(row.values, zone)
            # A day with no spend is a row with neither.
            if row.values["cost"] is not None or row.values["model"]:
                cost_usd = _cost_usd(row.values["cost"], sheet.headers["cost"])
                costs_usd[day, model_in(row.values["model"] or "")] += cost_usd
            days.add(day)
        except ValueError as error:
            problems.append(Problem(row.line, str(error)))
    if not days and problems:
        raise InvalidRequest(f"{path}:{min(problems).line}: {min(problems).message}")
    if not days:
        raise InvalidRequest(f"{path} has no costs; export days on which something was spent")
    rounded = {key: usd.quantize(SMALLEST_USD) for key, usd in costs_usd.items()}
    return Bill(min(days), max(days), rounded, sorted(problems), sheet.notes)


def model_in(line_item: str) -> str:
    return _TOKEN_KIND.sub("", " ".join(line_item.split())).strip(" -") or NO_MODEL


def _cost_usd(amount: Decimal | None, header: str) -> Decimal:
    if amount is None:
        raise ValueError(f"'{header}' is empty; fill it in")
    if abs(amount) >= _MOST_USD:
        raise ValueError(f"{header}: {amount} is too large for a cost; check the column")
    return amount


def _day(values: Mapping[str, Any], zone: ZoneInfo) -> date:
    if not 1970 < values["day"].year < 2200:
        raise ValueError(f"the day reads as the year {values['day'].year}; write it as 2026-03-31")
    day = _moment(values["day"], zone).astimezone(zone).date()
    if values["end"] and _moment(values["end"], zone) > _moment(day + timedelta(days=1), zone):
        raise ValueError(
            f"the row runs past the end of {day} in {zone}; "
            "export by day, and give the provider's --timezone"
        )
    return day


def _moment(written: date, zone: ZoneInfo) -> datetime:
    if not isinstance(written, datetime):
        return datetime.combine(written, time(), zone)
    return written if written.tzinfo else written.replace(tzinfo=zone)


class ModelNames:
    """Names that a bill cannot tell apart, such as an alias and its snapshot, are one model."""

    def __init__(self, used: Collection[str], given: Mapping[str, str]) -> None:
        for theirs, ours in given.items():
            if ours not in used:
                fix = suggest(ours, used)
                raise InvalidRequest(f"--model {theirs}={ours} names no model in the ledger; {fix}")
        self.used = used
        self._given = {model_in(theirs).casefold(): ours for theirs, ours in given.items()}
        self._snapshots: dict[tuple[str, ...], dict[str | None, str]] = defaultdict(dict)
        for name in sorted(used, key=lambda name: (len(name), name)):
            family, snapshot = _parsed(name)
            self._snapshots[family].setdefault(snapshot, name)

    def for_bill(self, name: str) -> str:
        return self._matched(self._given.get(name.casefold(), name))

    def for_ledger(self, name: str) -> str:
        """A difference may have been posted under the bill's name, before it was matched."""
        return self._matched(name) if name in self.used else self.for_bill(name)

    def _matched(self, name: str) -> str:
        family, snapshot = _parsed(name)
        known = self._snapshots.get(family, {})
        if found := known.get(None) or known.get(snapshot):
            return found
        if snapshot or not known:
            return name
        first, *others = known.values()
        if others:
            raise InvalidRequest(
                f"'{name}' could be {first} or {others[0]}; give --model '{name}={first}'"
            )
        return first


def _parsed(name: str) -> tuple[tuple[str, ...], str | None]:
    """`Claude Haiku 3.5` and `anthropic/claude-3-5-haiku-20241022` differ only in the snapshot."""
    name = name.casefold().rpartition("/")[2]
    dated = _SNAPSHOT.search(name)
    parts = re.findall(r"[^\W_]+", name[: dated.start()] if dated else name)
    words = sorted(part for part in parts if not part.isdigit())
    return (*words, *filter(str.isdigit, parts)), dated and dated[1] and dated[1] + dated[2]
