"""The ledger as a FinOps FOCUS 1.2 dataset, with the provider columns of 1.3 as well."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from tierline.db.queries import Row
from tierline.files.exports.ledger import POLICY_VERSION, Ledger

_COSTS = ("BilledCost", "EffectiveCost", "ListCost", "ContractedCost")
_SELLERS = (
    *("ProviderName", "PublisherName", "InvoiceIssuerName"),
    *("ServiceProviderName", "HostProviderName"),
)
_TIMES = {
    "BillingPeriodStart": "period_start",
    "BillingPeriodEnd": "period_end",
    "ChargePeriodStart": "charge_start",
    "ChargePeriodEnd": "charge_end",
}
_CUSTOM = {
    "x_ChargeId": "charge_id",
    "x_CorrectsChargeId": "corrects_charge_id",
    "x_TaskId": "task_id",
    "x_Period": "month",
    "x_Kind": "kind",
    "x_Basis": "basis",
    "x_Purpose": "purpose",
    "x_Tier": "tier",
    "x_Model": "model",
    "x_Machine": "machine",
    "x_Region": "region",
    "x_PolicyVersion": "policy_version",
    "x_InputTokens": "input_tokens",
    "x_CachedInputTokens": "cached_input_tokens",
    "x_OutputTokens": "output_tokens",
    "x_Doubt": "doubt",
}
COLUMNS = (
    *("BillingAccountId", "BillingAccountName", "SubAccountId", "SubAccountName", *_TIMES),
    *("ChargeCategory", "ChargeClass", "ChargeFrequency", "ChargeDescription"),
    *(*_COSTS, "BillingCurrency", "InvoiceId"),
    *("PricingQuantity", "PricingUnit", "ConsumedQuantity", "ConsumedUnit", *_SELLERS),
    *("ServiceCategory", "ServiceSubcategory", "ServiceName", "Tags", *_CUSTOM),
)

_TAGS = ("tenant", "feature", "workflow", "step")
_OURSELVES = "Internal"
_AI, _OTHER = ("AI and Machine Learning", "Generative AI"), ("Other", "Other (Other)")
_SERVICES = {
    "model": ("Model calls", *_AI),
    "hardware": ("Own hardware", *_AI),
    "idle": ("Idle hardware", *_AI),
    "tool": ("Tool calls", *_OTHER),
    "human": ("Human work", *_OTHER),
}
# A credit for people's time has no price of its own.
_PRICE = """coalesce(c.price, (
    SELECT price FROM tierline.charges
    WHERE task_id = c.task_id AND c.corrects_id IN (id, corrects_id) AND price IS NOT NULL
    ORDER BY id DESC LIMIT 1))"""
# A charge with no task, which is idle time or a bill's difference, is for a whole day.
_SELECTED = f"""
    f.*, {POLICY_VERSION} AS policy_version, to_char(f.period, 'YYYY-MM') AS month,
    f.period::timestamptz AS period_start,
    (f.period + interval '1 month')::timestamptz AS period_end,
    date_trunc(CASE WHEN f.task_id IS NULL THEN 'day' ELSE 'second' END, f.incurred_at)
        AS charge_start,
    CASE WHEN f.task_id IS NULL THEN date_trunc('day', f.incurred_at) + interval '1 day'
         ELSE date_trunc('second', f.incurred_at) + interval '1 second' END AS charge_end,
    coalesce((SELECT kind FROM tierline.charges WHERE id = c.corrects_id), f.kind) AS first_kind,
    trim_scale(round(coalesce(f.cost_usd / nullif(({_PRICE} ->> 'usd_per_hour')::numeric, 0),
                              CASE WHEN c.corrects_id IS NULL THEN c.busy_ms / 3600000 END, 0),
                     12)) AS hours,
    EXISTS (SELECT FROM tierline.closed_periods closed
            WHERE closed.period >= f.incurred_period AND closed.period < f.period
              AND closed.closed_at <= f.posted_at) AS is_for_closed_month
"""


def focus_rows(ledger: Ledger) -> Iterator[dict[str, Any]]:
    """FOCUS has no way to say that a cost is unknown, so unpriced charges are left out."""
    return map(_row, ledger.stream(_SELECTED, billed_only=True))


def _row(charge: Row) -> dict[str, Any]:
    is_adjustment = charge["first_kind"] == "correction"
    kind = "model" if is_adjustment else charge["first_kind"]
    service, category, subcategory = _SERVICES[kind]
    quantity, unit = (None, None) if is_adjustment else _usage(kind, charge)
    seller = (kind == "model" and charge["provider"]) or _OURSELVES
    description = "Difference from the provider's bill" if is_adjustment else service
    if charge["corrects_charge_id"]:
        description += ", corrected"
    if subject := charge["model"] or charge["machine"] or charge["step"]:
        description += f": {subject}"
    return {
        "BillingAccountId": "tierline",
        "BillingAccountName": "Tierline",
        "SubAccountId": charge["tenant"],
        "SubAccountName": charge["tenant"],
        **{column: _utc(charge[name]) for column, name in _TIMES.items()},
        "ChargeCategory": "Adjustment" if is_adjustment else "Usage",
        # The class is for what changes an invoiced period, late charges too, and nothing else.
        "ChargeClass": "Correction" if charge["is_for_closed_month"] else None,
        "ChargeFrequency": "One-Time" if is_adjustment else "Usage-Based",
        "ChargeDescription": description,
        **dict.fromkeys(_COSTS, charge["cost_usd"]),
        "BillingCurrency": "USD",
        "InvoiceId": None,
        "PricingQuantity": quantity,
        "PricingUnit": unit,
        "ConsumedQuantity": quantity,
        "ConsumedUnit": unit,
        **dict.fromkeys(_SELLERS, seller),
        "ServiceCategory": category,
        "ServiceSubcategory": subcategory,
        "ServiceName": service,
        "Tags": _tags(charge),
        **{column: charge[name] for column, name in _CUSTOM.items()},
    }


def _usage(kind: str, charge: Row) -> tuple[Any, str]:
    if kind == "model":
        return (charge["input_tokens"] or 0) + (charge["output_tokens"] or 0), "Tokens"
    if kind == "tool":
        return 0 if charge["corrects_charge_id"] else 1, "Requests"
    return charge["hours"], "Hours"


def _tags(charge: Row) -> str | None:
    tags = {name: charge[name] for name in _TAGS if charge[name] is not None}
    # Escaped, a semicolon starts no cell, so the guard against formulas leaves the values alone.
    return json.dumps(tags, ensure_ascii=False).replace(";", r"\u003b") if tags else None


def _utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
