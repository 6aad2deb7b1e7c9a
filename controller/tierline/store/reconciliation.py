"""Compares the ledger with a provider's bill, and posts the difference."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import accumulate
from typing import Any
from zoneinfo import ZoneInfo

from sqlalchemy import RowMapping, text

from tierline.errors import InvalidRequest, suggest
from tierline.imports.bills import SMALLEST_USD, Bill, ModelNames
from tierline.store.database import Database
from tierline.store.transactions import transaction

_PAYER = ("tenant", "feature", "workflow", "policy_version", "tier", "model")
_USES = """
    SELECT provider, tier, model, min(day) AS first_day FROM tierline.ledger_sums_now
    WHERE kind = 'model' AND provider IS NOT NULL AND model IS NOT NULL
    GROUP BY 1, 2, 3 ORDER BY max(day), 1, 2, 3
"""
_LOCK = text("SELECT pg_advisory_xact_lock(hashtextextended('tierline.reconcile', 0))")
# The zone's rules are applied in one place, so the days come as their edges.
_LEDGER = text("""
    SELECT CAST(:first_day AS date) + width_bucket(incurred_at, :edges) - 1 AS day, c.model, c.tier,
           c.tenant, c.feature, c.workflow, t.policy_version, c.task_id IS NOT NULL AS has_task,
           coalesce(sum(cost_usd), 0) AS cost_usd,
           count(*) FILTER (WHERE basis = 'unpriced' AND NOT EXISTS (
               SELECT FROM tierline.charges later
               WHERE later.task_id = c.task_id AND later.corrects_id = c.id)) AS unpriced_charges,
           coalesce(sum(cost_usd) FILTER (WHERE basis = 'estimated' AND NOT EXISTS (
               SELECT FROM tierline.charges later
               WHERE later.task_id = c.task_id AND later.corrects_id = c.id
                 AND later.basis <> 'estimated')), 0) AS estimated_usd
    FROM tierline.charges c LEFT JOIN tierline.tasks t ON t.id = c.task_id
    WHERE kind IN ('model', 'correction') AND machine IS NULL AND provider = :provider
      AND c.model IS NOT NULL AND (CAST(:tier AS text) IS NULL OR c.tier = :tier)
      AND incurred_at >= :since AND incurred_at < :until
    GROUP BY 1, 2, 3, 4, 5, 6, 7, 8 ORDER BY 1, 2, 3, 4, 5, 6, 7, 8
""")
_POST = text("""
    INSERT INTO tierline.charges (tenant, feature, workflow, policy_version, tier, provider, model,
                                  kind, basis, cost_usd, incurred_at, period)
    VALUES (:tenant, :feature, :workflow, :policy_version, :tier, :provider, :model,
            'correction', 'reported', trim_scale(:cost_usd), :incurred_at, :period)
""")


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
    """equal, differs, posted, or why it is held back: open-day, unused or missing."""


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
    edges = [_start(bill.first_day + timedelta(days=n), zone) for n in days]
    scope = {"provider": side.provider, "tier": side.tier, "first_day": bill.first_day}
    span = {"edges": edges, "since": edges[0], "until": edges[-1]}
    lines = []
    with transaction(database) as connection:
        if post:
            # Before the ledger is read, so that a second posting sees the first.
            connection.execute(_LOCK)
        now: datetime = connection.execute(text("SELECT now()")).scalar_one()
        charged: dict[tuple[date, str], list[RowMapping]] = defaultdict(list)
        for row in connection.execute(_LEDGER, scope | span).mappings():
            charged[row["day"], names.for_ledger(row["model"])].append(row)
        for day, model in sorted({*billed, *charged}):
            groups = charged[day, model]
            line = _compare(day, model, billed[day, model], groups)
            since, until = _start(day, zone), _start(day + timedelta(days=1), zone)
            doubts = {
                "open-day": now < until,
                "unused": model not in names.used or (day < side.first_day and not groups),
                "missing": line.bill_usd is None,
            }
            held = [d for d, holds in doubts.items() if holds and d not in include]
            if line.difference_usd and (held or now < since):
                line = replace(line, status=held[0] if held else "open-day")
            elif line.difference_usd and post:
                at = since + timedelta(
                    seconds=(min(until, now).timestamp() - since.timestamp()) / 2
                )
                entry = {"provider": side.provider, "incurred_at": at, "period": day}
                connection.execute(_POST, [entry | part for part in _spread(line, groups, side)])
                line = replace(line, status="posted")
            lines.append(line)
    return lines


def _start(day: date, zone: ZoneInfo) -> datetime:
    return datetime.combine(day, time(), zone)


def _compare(day: date, model: str, billed: dict[str, Decimal], groups: list[RowMapping]) -> Line:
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


def _spread(line: Line, groups: list[RowMapping], side: Side) -> Iterator[dict[str, Any]]:
    payers = [group for group in groups if group["has_task"] and group["cost_usd"] > 0]
    if not payers:
        tier = side.tier or side.tiers_by_model.get(line.model)
        nobody = dict.fromkeys(_PAYER) | {"tier": tier, "model": line.model}
        yield nobody | {"cost_usd": line.difference_usd}
        return
    # Rounding the running total makes the parts add up exactly.
    *running_usd, all_usd = accumulate(payer["cost_usd"] for payer in payers)
    cuts = [(line.difference_usd * usd / all_usd).quantize(SMALLEST_USD) for usd in running_usd]
    for payer, low, high in zip(payers, [0, *cuts], [*cuts, line.difference_usd], strict=True):
        if high != low:
            yield {name: payer[name] for name in _PAYER} | {"cost_usd": high - low}
