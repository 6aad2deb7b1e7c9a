"""Puts a price's rates on a call's usage, and says where a rate is missing."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from tierline.base.validation import rounded
from tierline.config.prices import Price
from tierline.steps.attempts import Charge
from tierline.wire.model import Usage
from tierline.wire.usage_names import TOKEN_PARTS

# What providers call the class of service that their listed rates are for.
STANDARD_SERVICE = (None, "auto", "default", "standard", "standard_only", "on_demand")
LONG_CACHE_WRITES = ("cache_write_1h", "cache_write_12h")
SHARED_MACHINE = "its machine may have worked on other calls at the same time"

_WITHIN = TOKEN_PARTS | {"cached_input": ("input",), "cache_write": ("input",)}
# Without a rate of their own, these cost what other input does. The rest cost more.
_LIKE_OTHER_INPUT = ("cached_input", "cache_write", "cached_audio", "image_input", "video_input")
_FREE_SERVER_TOOLS = ("web_fetch", "tool_search")
# Anthropic's hour and OpenAI's twelve both cost twice the input rate.
_LONG_WRITE_MULTIPLE = 2
_SMALLEST_USD = Decimal("1e-12")
_ALWAYS_STORED = {
    *("first_day", "usd_per_hour", "input_usd_per_mtok", "output_usd_per_mtok"),
    *("cached_input_usd_per_mtok", "cache_write_usd_per_mtok"),
}


def stored_rates(price: Price) -> dict[str, Any]:
    """The rates that every charge stores. It adds any others that it used, under `extras`."""
    return price.model_dump(mode="json", include=_ALWAYS_STORED, exclude_none=True, by_alias=True)


def charge_for_time(
    price: Price, rates: dict[str, Any], usage: Usage, busy_ms: float, doubts: Iterable[str]
) -> Charge:
    assert price.usd_per_hour is not None
    billed_ms = Decimal(f"{busy_ms:.3f}")
    cost = (price.usd_per_hour * billed_ms / 3_600_000).quantize(_SMALLEST_USD)
    doubt = as_doubt(doubts)
    return Charge(
        "hardware", "estimated" if doubt else "computed", cost, usage, rates, billed_ms, doubt
    )


def charge_for_usage(
    price: Price | None, rates: dict[str, Any], usage: Usage, doubts: Iterable[str] = ()
) -> Charge | None:
    """The cost that the provider reports, else that at the price. None if there is neither.

    `doubts` are about the counts or the price, so a reported cost is free of them.
    """
    if usage.reported_usd:
        doubt = as_doubt(usage.doubts)
        # A provider that adds up floats has noise in its last places.
        usd = rounded(usage.reported_usd)
        return Charge("model", "estimated" if doubt else "reported", usd, usage, doubt=doubt)
    if price is None:
        return None
    cost, extras, missing = _cost_usd(price, usage)
    all_doubts = [*usage.doubts, *doubts, *missing]
    if usage.reported_usd is not None and cost:
        # A gateway writes 0 both for a model that it cannot price and for a hit in its own cache.
        all_doubts.append("it reports a cost of 0 beside real usage")
    doubt = as_doubt(all_doubts)
    rates = rates | {"extras": extras} if extras else rates
    return Charge("model", "estimated" if doubt else "computed", cost, usage, rates, doubt=doubt)


def as_doubt(doubts: Iterable[str]) -> str | None:
    return "; ".join(dict.fromkeys(doubts)) or None


def worst_usd(price: Price, usage: Usage, parts: Iterable[str]) -> Decimal:
    """As if each token were of the dearest kind, among the usual ones and these parts."""
    dearest = dict.fromkeys(("input", "output"), Decimal(0))
    for kind in ("input", "output", "cached_input", "cache_write", *parts):
        side = _WITHIN.get(kind, (kind,))[-1]
        dearest[side] = max(dearest[side], _rate(price, kind) or Decimal(0))
    cost = dearest["input"] * usage.input_tokens + dearest["output"] * usage.output_tokens
    fees = price.server_tool_usd or {}
    return cost.scaleb(-6) + sum(fees.get(tool, 0) * n for tool, n in usage.server_tools.items())


def _rate(price: Price, kind: str) -> Decimal | None:
    if (rate := price.rate(kind)) is None and kind in LONG_CACHE_WRITES:
        return (price.input_usd_per_mtok or Decimal(0)) * _LONG_WRITE_MULTIPLE
    return rate


def _cost_usd(price: Price, usage: Usage) -> tuple[Decimal, dict[str, Any], list[str]]:
    """Also the counts and rates that a charge has no column for, and the rates that are missing."""
    left = {
        "input": usage.input_tokens,
        "output": usage.output_tokens,
        "cached_input": usage.cached_input_tokens,
        "cache_write": usage.cache_write_tokens,
        **usage.parts,
    }
    cost = Decimal(0)
    extras: dict[str, Any] = {}
    missing = []
    for kind in (*_WITHIN, "input", "output"):
        if not left.get(kind):
            continue
        if price.rate(kind) is None and kind not in _LIKE_OTHER_INPUT:
            missing.append(f"its price has no {kind}_usd_per_mtok")
        if (rate := _rate(price, kind)) is None:
            continue
        wholes = [whole for whole in _WITHIN.get(kind, ()) if whole in left]
        tokens = min(left[name] for name in (kind, *wholes))
        for whole in wholes:
            left[whole] -= tokens
        cost += rate * tokens
        if kind in TOKEN_PARTS:
            extras[kind] = {"tokens": tokens, "usd_per_mtok": str(rate)}
    if usage.cached_input_tokens and "cached_audio" not in extras:
        dearer = (kind for kind in extras if kind.endswith("_input"))
        if kind := next((k for k in dearer if price.rate(k) != price.rate("input")), ""):
            missing.append(f"it is not known how much of its {kind} was cached")

    service_tier = None if usage.service_tier in STANDARD_SERVICE else usage.service_tier
    for key, name, multipliers in (
        ("service_tier", service_tier, price.service_tier_multipliers),
        ("region", usage.billed_region, price.region_multipliers),
    ):
        if name and (multiplier := (multipliers or {}).get(name)) is None:
            missing.append(f"its price has no {key}_multipliers for {name}")
        elif name and multiplier and multiplier != 1:
            cost *= multiplier
            extras[key] = {"name": name, "multiplier": str(multiplier)}

    cost = cost.scaleb(-6)
    for tool, uses in usage.server_tools.items():
        if (usd := (price.server_tool_usd or {}).get(tool)) is not None:
            cost += usd * uses
            extras[tool] = {"uses": uses, "usd": str(usd)}
        elif tool not in _FREE_SERVER_TOOLS:
            missing.append(f"its price has no server_tool_usd for {tool}")
    return cost, extras, missing
