"""Reads a provider's cost export, and finds the ledger's name for each model in it."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from tierline.base.errors import InvalidRequest, suggest
from tierline.tables.rows import RowResult, by_line, plain_name
from tierline.tables.sheet import Column, Sheet, read_sheet
from tierline.tables.table import TableOptions

SMALLEST_USD = Decimal("1e-12")

_DAY = ("usage_date_utc", "start_time", "start_time_iso", "ChargePeriodStart", "usage_date")
_MODEL = ("model_permaslug", "model_name", "x_Model", "meter_name", "meter")
_COST = ("cost_usd", "cost_in_usd", "amount_value", "cost_total", "BilledCost")
_CURRENCY = ("amount_currency", "billing_currency", "billing_currency_code")
COLUMNS = (
    Column("day", "moment", [*_DAY, "date", "created_at"], required=True),
    Column("end", "moment", ["end_time", "end_time_iso", "ChargePeriodEnd"]),
    Column("model", "text", [*_MODEL, "x_SkuMeterName", "SkuMeter", "ChargeDescription"]),
    Column("line_item"),
    Column("cost", "money", [*_COST, "cost_in_billing_currency", "amount"]),
    Column("currency", "text", _CURRENCY),
    Column("quantity"),
    Column("quantity_unit"),
)

_MOST_USD = 10**12
_OTHER_CURRENCY = re.compile(
    r"[€£¥₹₩]|(?<![A-Z])(AUD|BRL|CAD|CHF|CNY|DKK|EUR|GBP|INR|JPY|KRW|NOK|NZD|PLN|SEK|TWD)(?![A-Z])"
)
# Azure's meters leave out the first word of a model's name: "5.4 mini" is gpt-5.4-mini.
_FIRST_WORDS = ("gpt", "grok", "deepseek", "kimi")
_SNAPSHOT = re.compile(r"[-@_ ](?:(?:20\d\d-?)?(\d\d)-?(\d\d)|latest)$")
# OpenAI: "priority | gpt-audio text, cached input".
_SERVICE_TIER = r"priority|fast|flex|batch(?: api)?|scale|standard|default"
_OPENAI = re.compile(
    rf"(?:(?:{_SERVICE_TIER}) ?\| ?)*(?P<model>[^,|]+?)"
    r"(?:(?: text| audio| image)?, ?[^|]*(?:input|output|cach|token|reasoning)[^|]*)?",
    re.IGNORECASE,
)
# Azure: "5.6 sol LongCo Cd Wr Std Gl 1M Tokens". The model ends where the kind of token begins,
# less the service tier, context length or deployment that may stand before it.
_TOKEN_KIND = r"inpt?|input|outpt?|output|out|opt|cached?|c+hd|cd|tokens"
_QUALIFIER = (
    r"batch|pp|priority|flex|std|(?:short|long)(?:co|[ -]context)"
    r"|gl|glbl|global|dz|dzn|dzone|data[ -]?zone|regnl|rgnl|regional|1[km]"
)
_AZURE = re.compile(
    rf"(?:[ -](?:{_QUALIFIER})){{0,6}}[ -](?:{_TOKEN_KIND})(?:[ -].*)?$", re.IGNORECASE
)


@dataclass(frozen=True)
class Bill:
    first_day: date
    last_day: date
    costs_usd: Mapping[tuple[date, str], Decimal]
    """By day, and the provider's name for the model."""
    tokens: Mapping[tuple[date, str], Decimal]
    """Likewise, where the file counts them."""
    since: datetime
    until: datetime
    """What its rows cover, which may be less than its first and last day."""
    problems: list[RowResult]
    notes: list[str]


def read_bill(path: Path, options: TableOptions, zone: ZoneInfo) -> Bill:
    """Raises InvalidRequest for what is wrong with the whole file."""
    sheet = read_sheet(path, COLUMNS, options, [["model", "line_item"], ["cost"]])
    _require_dollars(path, sheet)
    problems = list(sheet.problems)
    costs_usd: dict[tuple[date, str], Decimal] = defaultdict(Decimal)
    tokens: dict[tuple[date, str], Decimal] = defaultdict(Decimal)
    spans = []
    for row in sheet.rows:
        values = row.values
        try:
            since, until = _span(values, zone)
            name = values["model"] or values["line_item"] or ""
            # A day with no spend is a row with neither.
            if values["cost"] is not None or name:
                key = since.date(), model_in(name)
                costs_usd[key] += _cost_usd(values["cost"], sheet.headers["cost"])
                is_count = re.fullmatch(r"\d{1,20}([.,]0)?", values["quantity"] or "")
                if is_count and values["quantity_unit"] == "tokens":
                    tokens[key] += Decimal(values["quantity"].replace(",", "."))
            spans.append((since, until))
        except ValueError as error:
            problems.append(RowResult(row.line, "refused", str(error)))
    problems = by_line(problems)
    if not spans and problems:
        raise InvalidRequest(f"{path}:{problems[0].line}: {problems[0].problem}")
    if not spans:
        raise InvalidRequest(f"{path} has no costs; export days on which something was spent")
    starts, ends = zip(*spans, strict=True)
    return Bill(
        min(starts).date(),
        max(starts).date(),
        {key: usd.quantize(SMALLEST_USD) for key, usd in costs_usd.items()},
        dict(tokens),
        min(starts),
        max(ends),
        problems,
        sheet.notes,
    )


def _require_dollars(path: Path, sheet: Sheet) -> None:
    header = sheet.headers["cost"]
    # Azure gives dollars beside the billing currency, which is then about another column.
    if "usd" in plain_name(header):
        return
    fix = "name a column of dollars with --column cost=HEADER"
    in_header = _OTHER_CURRENCY.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header).upper())
    for row in sheet.rows:
        currency = in_header[0] if in_header else row.values["currency"]
        if currency and currency.upper() not in ("USD", "US$", "$"):
            raise InvalidRequest(
                f"{path}:{row.line}: the cost is in {currency!r:.20}, and the ledger in US "
                f"dollars; {fix}"
            )
    if "currency" in plain_name(header) and "currency" not in sheet.headers:
        raise InvalidRequest(
            f"{path} does not say which currency '{header}' is in; export that too, or {fix}"
        )


def _cost_usd(amount: Decimal | None, header: str) -> Decimal:
    if amount is None:
        raise ValueError(f"'{header}' is empty; fill it in")
    if abs(amount) >= _MOST_USD:
        raise ValueError(f"{header}: {amount} is too large for a cost; check the column")
    return amount


def _span(values: Mapping[str, Any], zone: ZoneInfo) -> tuple[datetime, datetime]:
    """With no end, a row is a whole day if it starts at midnight, and else one request."""
    if not 1970 < values["day"].year < 2200:
        raise ValueError(f"the day reads as the year {values['day'].year}; write it as 2026-03-31")
    since = in_zone(values["day"], zone).astimezone(zone)
    midnight = in_zone(since.date() + timedelta(days=1), zone)
    until = in_zone(values["end"], zone) if values["end"] else since
    if until > midnight:
        raise ValueError(
            f"the row runs past the end of {since.date()} in {zone}; "
            "export by day, and give the provider's --timezone"
        )
    return since, midnight if until == since and since.time() == time() else until


def in_zone(written: date, zone: ZoneInfo) -> datetime:
    """A day stands for its start."""
    if not isinstance(written, datetime):
        return datetime.combine(written, time(), zone)
    return written if written.tzinfo else written.replace(tzinfo=zone)


class ModelNames:
    """Names that a bill cannot tell apart, such as an alias and its snapshot, are one model."""

    def __init__(
        self, used: Collection[str], given: Mapping[str, str], ignored: Collection[str] = ()
    ) -> None:
        for theirs, ours in given.items():
            if ours not in used:
                fix = suggest(ours, used)
                raise InvalidRequest(f"--model {theirs}={ours} names no model in the ledger; {fix}")
        self.used = used
        self._ignored = [model_in(pattern).casefold() for pattern in ignored]
        self._given = {model_in(theirs).casefold(): ours for theirs, ours in given.items()}
        self._snapshots: dict[tuple[str, ...], dict[str | None, str]] = defaultdict(dict)
        for name in sorted(used, key=lambda name: (len(name), name)):
            family, snapshot = _parsed(name)
            self._snapshots[family].setdefault(snapshot, name)

    def for_bill(self, name: str) -> str:
        return self._matched(self._given.get(name.casefold(), name))

    def for_ledger(self, name: str) -> str:
        """A difference may have been posted under the bill's name, before it was matched."""
        return self._matched(name) if name in self.used else self.for_bill(model_in(name))

    def is_ignored(self, name: str) -> bool:
        """A line for one of the ledger's models never is, or that model would be credited."""
        plain = name.casefold()
        if plain in self._ignored:
            return name not in self.used
        # Nor does a wildcard cover one that names such a model, as `evals | gpt-4.1, input` does.
        return any(fnmatchcase(plain, each) for each in self._ignored) and not any(
            self._matched(part.strip()) in self.used for part in re.split("[|,]", name)
        )

    def _matched(self, name: str) -> str:
        family, snapshot = _parsed(name)
        families = {_parsed(f"{word} {name}")[0] for word in _FIRST_WORDS} & self._snapshots.keys()
        if family not in self._snapshots and len(families) == 1:
            [family] = families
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
    # A bill names a fine-tuned model by its base alone.
    name = re.sub(r"^ft:([^:]+):.*", r"ft-\1", name)
    dated = _SNAPSHOT.search(name)
    parts = re.findall(r"[^\W_]+", name[: dated.start()] if dated else name)
    words = sorted(part for part in parts if not part.isdigit())
    return (*words, *filter(str.isdigit, parts)), dated and dated[1] and dated[1] + dated[2]


def model_in(line_item: str) -> str:
    """What is not recognised is left as it is."""
    name = " ".join(line_item.split())
    if found := _OPENAI.fullmatch(name):
        name = _AZURE.sub("", found["model"])
    return name.strip(" -") or "(no model)"
