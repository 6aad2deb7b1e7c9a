"""Compares the ledger with a provider's bill, and posts the difference."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import accumulate
from typing import Any
from zoneinfo import ZoneInfo

from tierline.base.errors import InvalidRequest, suggest
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.files.bills import SMALLEST_USD, Bill, ModelNames, in_zone

_PAYER = ("tenant", "feature", "workflow", "policy_version", "tier", "model")
# With no count of tokens to go by, a bill further below the exact charges is taken for a part.
_MOST_DISCOUNT = Decimal("0.25")
# Calls around midnight can fall on the provider's other day.
_TOKEN_SLACK = Decimal("0.01")
_USES = """
    SELECT provider, tier, model, min(day) AS first_day FROM tierline.ledger_sums_now
    WHERE kind = 'model' AND provider IS NOT NULL AND model IS NOT NULL
    GROUP BY 1, 2, 3 ORDER BY max(day), 1, 2, 3
"""
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('tierline.reconcile', 0))"
# The zone's rules are applied in one place, so the days come as their edges.
_LEDGER = """
    SELECT CAST(:first_day AS date) + width_bucket(incurred_at, :edges) - 1 AS day, c.model, c.tier,
           c.tenant, c.feature, c.workflow, t.policy_version, c.task_id IS NOT NULL AS has_task,
           coalesce(sum(cost_usd), 0) AS cost_usd,
           count(*) FILTER (WHERE basis = 'unpriced' AND NOT EXISTS (
               SELECT FROM tierline.charges later
               WHERE later.task_id = c.task_id AND later.corrects_id = c.id)) AS unpriced_charges,
           coalesce(sum(cost_usd) FILTER (WHERE is_estimate), 0) AS estimated_usd,
           coalesce(sum(coalesce(input_tokens, 0) + coalesce(output_tokens, 0))
                    FILTER (WHERE NOT is_estimate), 0) AS tokens,
           coalesce(sum(cost_usd) FILTER (WHERE NOT is_estimate AND c.task_id IS NOT NULL
               AND incurred_at NOT BETWEEN :billed_since AND :billed_until), 0) AS uncovered_usd
    FROM tierline.charges c LEFT JOIN tierline.tasks t ON t.id = c.task_id, LATERAL (
        SELECT basis = 'estimated' AND NOT EXISTS (
            SELECT FROM tierline.charges later
            WHERE later.task_id = c.task_id AND later.corrects_id = c.id
              AND later.basis <> 'estimated') AS is_estimate) standing
    WHERE kind IN ('model', 'correction') AND machine IS NULL AND provider = :provider
      AND c.model IS NOT NULL AND incurred_at >= :since AND incurred_at < :until
    GROUP BY 1, 2, 3, 4, 5, 6, 7, 8 ORDER BY 1, 2, 3, 4, 5, 6, 7, 8
"""
_POST = """
    INSERT INTO tierline.charges (tenant, feature, workflow, policy_version, tier, provider, model,
                                  kind, basis, cost_usd, incurred_at, period)
    VALUES (:tenant, :feature, :workflow, :policy_version, :tier, :provider, :model,
            'correction', 'reported', trim_scale(:cost_usd), :incurred_at, :period)
"""


@dataclass(frozen=True)
class Side:
    """The charges that a bill is for."""

    provider: str
    tier: str | None
    tiers_by_model: Mapping[str, str]
    """Each model that was ever called, with the last tier to do so."""
    other_tiers: Sequence[str]
    """Those left out that call one of these models at the same provider."""
    first_day: date
    """Of the charges. What was billed before it was for something else."""


@dataclass(frozen=True)
class Line:
    day: date
    model: str
    billed_as: list[str]
    bill_usd: Decimal | None
    ledger_usd: Decimal | None
    difference_usd: Decimal
    posted_before_usd: Decimal
    estimated_usd: Decimal
    unpriced_charges: int
    status: str
    """equal, differs, posted, or why it is held back: one of the doubts below, or blocked."""


def pick_side(database: Database, provider: str | None, tier: str | None) -> Side:
    uses = chosen = database.rows(_USES)
    if not uses:
        raise InvalidRequest("the ledger has no charges by the token; run tasks on such a tier")
    for column, name in (("provider", provider), ("tier", tier)):
        known = {use[column] for use in chosen}
        if name is not None and name not in known:
            raise InvalidRequest(
                f"the {column} '{name}' has no charges by the token; {suggest(name, known)}"
            )
        chosen = [use for use in chosen if name in (None, use[column])]
    provider, *others = providers = sorted({use["provider"] for use in chosen})
    if others:
        raise InvalidRequest(
            f"the ledger has charges from {', '.join(providers)}; "
            f"say whose bill this is with --provider{'' if tier else ' or --tier'}"
        )
    tiers_by_model = {use["model"]: use["tier"] for use in chosen}
    sharing = (u for u in uses if u["provider"] == provider and u["model"] in tiers_by_model)
    other_tiers = sorted({use["tier"] for use in sharing if use not in chosen})
    first_day = min(use["first_day"] for use in chosen)
    return Side(provider, tier, tiers_by_model, other_tiers, first_day)


def reconcile(
    database: Database,
    bill: Bill,
    side: Side,
    names: ModelNames,
    zone: ZoneInfo,
    *,
    post: bool,
    include: Collection[str] = (),
) -> list[Line]:
    """`include` names the statuses to post though they would be held back."""
    billed: dict[tuple[date, str], dict[str, Decimal]] = defaultdict(dict)
    for (day, name), cost_usd in bill.costs_usd.items():
        billed[day, names.for_bill(name)][name] = cost_usd
    days = range((bill.last_day - bill.first_day).days + 2)
    edges = [in_zone(bill.first_day + timedelta(days=n), zone) for n in days]
    scope = {"provider": side.provider, "first_day": bill.first_day, "edges": edges}
    scope |= {"since": edges[0], "until": edges[-1]}
    scope |= {"billed_since": bill.since, "billed_until": bill.until}
    with database.transaction() as session:
        if post:
            # Before the ledger is read, so that a second posting sees the first.
            session.rows(_LOCK)
        now: datetime = session.value("SELECT now()")
        charged: dict[tuple[date, str], list[Row]] = defaultdict(list)
        shared = set()
        for row in session.rows(_LEDGER, **scope):
            key = row["day"], names.for_ledger(row["model"])
            if side.tier in (None, row["tier"]):
                charged[key].append(row)
            else:
                shared.add(key)
        today = now.astimezone(zone).date()
        lines = []
        for day, model in sorted({*billed, *charged}):
            groups = charged[day, model]
            line = _compare(day, model, billed[day, model], groups)
            doubts = {
                "ignored": names.is_ignored(model),
                "unused": model not in names.used or (day < side.first_day and not groups),
                "open-day": day >= today,
                "missing": line.bill_usd is None,
                "partial": _is_partial(line, groups, bill),
                "shared": (day, model) in shared and line.difference_usd > 0,
            }
            held = [doubt for doubt, holds in doubts.items() if holds and doubt not in include]
            if line.difference_usd and (held or day > today):
                line = replace(line, status=held[0] if held else "open-day")
            lines.append(line)
        lines = _with_neighbours_held(lines)
        # An unexplained line may be part of another's cost, which would then be credited away.
        blocked = {line.day.replace(day=1) for line in unexplained(lines, names)}
        for index, line in enumerate(lines):
            if line.status == "differs" and line.day.replace(day=1) in blocked:
                lines[index] = replace(line, status="blocked")
            elif line.status == "differs" and post:
                since, until = in_zone(line.day, zone), in_zone(line.day + timedelta(days=1), zone)
                seconds = min(until, now).timestamp() - since.timestamp()
                at = since + timedelta(seconds=seconds / 2)
                entry = {"provider": side.provider, "incurred_at": at, "period": line.day}
                for part in _spread(line, charged[line.day, line.model], side):
                    session.rows(_POST, **entry, **part)
                lines[index] = replace(line, status="posted")
    return lines


def unexplained(lines: list[Line], names: ModelNames) -> list[Line]:
    return [line for line in lines if line.status == "unused" and line.model not in names.used]


def _with_neighbours_held(lines: list[Line]) -> list[Line]:
    """What one day's bill lacks may be billed on the next, and would then count twice."""
    short = {
        (line.day + timedelta(days=days), line.model): line.status
        for line in lines
        if line.status in ("partial", "missing")
        for days in (-1, 1)
    }
    return [
        replace(line, status=short.get((line.day, line.model), line.status))
        if line.status == "differs" and line.difference_usd > 0
        else line
        for line in lines
    ]


def _is_partial(line: Line, groups: list[Row], bill: Bill) -> bool:
    """Whether a credit would take back calls that were made, which the bill seems to lack."""
    exact_usd = (line.ledger_usd or 0) - line.posted_before_usd - line.estimated_usd
    if line.bill_usd is None or line.difference_usd >= 0 or line.bill_usd >= exact_usd:
        return False
    if sum(group["uncovered_usd"] for group in groups) > 0:
        return True
    counts = [
        bill.tokens[key] for name in line.billed_as if (key := (line.day, name)) in bill.tokens
    ]
    if counts and (tokens := sum(group["tokens"] for group in groups)):
        return bool(sum(counts) < tokens * (1 - _TOKEN_SLACK))
    return line.bill_usd < exact_usd * (1 - _MOST_DISCOUNT)


def _compare(day: date, model: str, billed: dict[str, Decimal], groups: list[Row]) -> Line:
    bill_usd = sum(billed.values(), Decimal(0))
    ledger_usd = sum((group["cost_usd"] for group in groups), Decimal(0))
    return Line(
        day,
        model,
        sorted(billed),
        bill_usd.normalize() if billed else None,
        ledger_usd.normalize() if groups else None,
        (bill_usd - ledger_usd).normalize(),
        sum((g["cost_usd"] for g in groups if not g["has_task"]), Decimal(0)).normalize(),
        sum((group["estimated_usd"] for group in groups), Decimal(0)).normalize(),
        sum(group["unpriced_charges"] for group in groups),
        "equal" if bill_usd == ledger_usd else "differs",
    )


def _spread(line: Line, groups: list[Row], side: Side) -> Iterator[dict[str, Any]]:
    payers = [group for group in groups if group["has_task"] and group["cost_usd"] > 0]
    if not payers:
        tier = side.tier or side.tiers_by_model.get(line.model)
        nobody = dict.fromkeys(_PAYER) | {"tier": tier, "model": line.model}
        yield nobody | {"cost_usd": line.difference_usd}
        return
    # An estimate is what a lower bill most likely left out, so its payer is credited first.
    zero = Decimal(0)
    guessed_usd: Decimal = sum((payer["estimated_usd"] for payer in payers), zero)
    unsettled_usd = max(guessed_usd + min(line.posted_before_usd, zero), zero)
    first_usd = max(min(line.difference_usd, zero), -unsettled_usd)
    rate = first_usd / guessed_usd if first_usd else 0
    firsts = [payer["estimated_usd"] * rate for payer in payers]
    weights = [payer["cost_usd"] + usd for payer, usd in zip(payers, firsts, strict=True)]
    rest = (line.difference_usd - first_usd) / (sum(weights) or 1)
    parts = [usd + weight * rest for usd, weight in zip(firsts, weights, strict=True)]
    # Rounding the running total makes the parts add up exactly.
    cuts = [usd.quantize(SMALLEST_USD) for usd in accumulate(parts[:-1])]
    for payer, low, high in zip(payers, [0, *cuts], [*cuts, line.difference_usd], strict=True):
        if high != low:
            yield {name: payer[name] for name in _PAYER} | {"cost_usd": high - low}
