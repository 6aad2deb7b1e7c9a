"""What a model call can cost at worst, and what it did cost."""

import json
import math
import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from tierline.config.prices import Price
from tierline.config.tier import RemoteTier, Tier
from tierline.steps.attempts import Charge
from tierline.steps.rates import (
    LONG_CACHE_WRITES,
    SHARED_MACHINE,
    charge_for_time,
    charge_for_usage,
    stored_rates,
    worst_usd,
)
from tierline.wire.model import ModelAnswer, ModelRequest, Usage
from tierline.wire.usage import with_search
from tierline.wire.usage_names import TOKEN_PARTS

_BYTES_PER_TOKEN = 4
_LIKELY_IMAGE_TOKENS = 1000
# Servers add a chat template, and instructions of their own for tools and schemas.
_TEMPLATE_TOKENS = 64
_TOOL_TEMPLATE_TOKENS = 512
# Rough CPU rates. They only price a call whose runner died before it could say how long it took.
_PREFILL_TOKENS_PER_S = 100
_DECODE_TOKENS_PER_S = 20
# In a request's JSON, where the quotes of a user's own text are escaped.
_ASKS_FOR_PART = re.compile(r'"(?:ttl|type)": "(1h|12h|input_audio|video_url)"')
_PARTS = {
    "1h": "cache_write_1h",
    "12h": "cache_write_12h",
    "input_audio": "audio_input",
    "video_url": "video_input",
}


@dataclass(frozen=True)
class InputSize:
    likely_tokens: int
    most_text_tokens: int
    images: int = 0
    parts: frozenset[str] = frozenset()
    """The kinds of token with a rate of their own that the request may be billed for."""

    @classmethod
    def of(cls, request: ModelRequest) -> "InputSize":
        # An image's tokens have nothing to do with the length of its data.
        messages, images = request.split_images()
        parts = [messages, request.output_schema, [vars(tool) for tool in request.tools]]
        written = "".join(json.dumps(part, ensure_ascii=False) for part in parts if part)
        size_bytes = len(written.encode(errors="replace"))
        template_tokens = _TOOL_TEMPLATE_TOKENS if request.tools else _TEMPLATE_TOKENS
        text_tokens = math.ceil(size_bytes / _BYTES_PER_TOKEN)
        likely_tokens = text_tokens + len(images) * _LIKELY_IMAGE_TOKENS
        kinds = _parts_in(written).union(["image_input"] if images else [])
        # No tokeniser makes more than one token of a byte.
        return cls(likely_tokens, size_bytes + template_tokens, len(images), kinds)


def _parts_in(written: str) -> frozenset[str]:
    return frozenset(_PARTS[found] for found in _ASKS_FOR_PART.findall(written))


def hold_usd(
    tier: Tier, size: InputSize, max_output_tokens: int, *, at: datetime | None = None
) -> Decimal:
    if tier.is_hardware:
        return Decimal(0)
    image_tokens = size.images * tier.max_tokens_per_image if isinstance(tier, RemoteTier) else 0
    most_tokens = size.most_text_tokens + image_tokens
    input_tokens = min(most_tokens, tier.context_tokens or most_tokens)
    usage = Usage(input_tokens=input_tokens, output_tokens=max_output_tokens)
    usage = _with_what_was_asked(usage, tier, size)
    parts = {"audio_output", "image_output", *_parts_asked(tier, size)}
    held = []
    for price in _possible_prices(tier, input_tokens, at):
        each, tools, multiplier = parts, usage.server_tools, Decimal(1)
        if tier.price:
            # Whoever wrote a rate expects to be billed at it.
            each = parts | {part for part in TOKEN_PARTS if price.rate(part)}
            tools = dict.fromkeys(price.server_tool_usd or (), 1)
        for multipliers in (price.service_tier_multipliers, price.region_multipliers):
            multiplier *= max([Decimal(1), *(multipliers or {}).values()])
        worst = usage.model_copy(update={"server_tools": tools}) if tools else usage
        held.append(worst_usd(price, worst, each) * multiplier)
    return max(held)


def _possible_prices(tier: Tier, input_tokens: int, at: datetime | None) -> list[Price]:
    start = at or datetime.now(UTC)
    # A call is priced at its end, which may be past an off-peak window or a change of price.
    hours = min(math.ceil(tier.timeout / 3600), 24)
    times = [start + timedelta(hours=hour) for hour in range(hours + 1)]
    if tier.price:
        first, last = tier.price_at(start), tier.price_at(times[-1])
        return list(filter(None, [first] if first is last else map(tier.price_at, times)))
    listing = tier.listing()
    # Unless the tier names one, an account's settings or an agent's may choose the dearest.
    named = _named_service_tier(tier)
    service_tiers = [None, *([named] if named else listing.service_tiers)]
    return [
        listing.price(time, input_tokens, each, or_fewer=True)
        for time in times
        for each in service_tiers
    ]


def _named_service_tier(tier: Tier) -> str | None:
    named = tier.params.get("service_tier")
    return named if isinstance(named, str) and named != "auto" else None


def _parts_asked(tier: Tier, size: InputSize) -> frozenset[str]:
    return size.parts | _parts_in(json.dumps(tier.params)) if tier.params else size.parts


def _with_what_was_asked(usage: Usage, tier: Tier, size: InputSize) -> Usage:
    """Adds what the request is billed for, where the reply is silent about it."""
    more: dict[str, Any] = {}
    if not usage.service_tier and (named := _named_service_tier(tier)):
        more["service_tier"] = named
    if usage.cache_write_tokens and usage.parts.keys().isdisjoint(LONG_CACHE_WRITES):
        for part in _parts_asked(tier, size).intersection(LONG_CACHE_WRITES):
            more["parts"] = usage.parts | {part: usage.cache_write_tokens}
            more["doubts"] = (*usage.doubts, "its usage does not say how long its cache lasts")
    usage = usage.model_copy(update=more) if more else usage
    return with_search(usage, tier.model, is_asked="web_search_options" in tier.params)


def charge_if_lost(tier: Tier, size: InputSize, max_output_tokens: int) -> Charge:
    """Nobody saw the answer, so assume that it ran to its cap."""
    usage = Usage(input_tokens=size.likely_tokens, output_tokens=max_output_tokens)
    busy_s = size.likely_tokens / _PREFILL_TOKENS_PER_S + max_output_tokens / _DECODE_TOKENS_PER_S
    usage = _with_what_was_asked(usage, tier, size)
    return _charge(tier, usage, busy_s * 1000, "its answer never came whole", None)


def charge_for(
    tier: Tier,
    size: InputSize,
    answer: ModelAnswer,
    max_output_tokens: int,
    *,
    at: datetime | None = None,
) -> Charge:
    usage = answer.usage or Usage(input_tokens=0, output_tokens=0)
    is_waived = usage.reported_usd == 0 and not (answer.text or answer.tool_calls)
    if is_waived and tier.waives_empty_answers:
        return Charge("model", "reported", Decimal(0), usage)
    unmetered = None
    if answer.is_cut:
        unmetered = "its stream ended early"
    elif answer.usage is None:
        unmetered = "its server gave no usage"
    elif not tier.has_workers and not (usage.input_tokens and usage.output_tokens):
        # Zeros are what some servers write when they have not counted.
        has_answer = answer.text or answer.tool_calls or answer.reasoning_bytes
        unmetered = "its server counted no tokens beside an answer" if has_answer else None
    if unmetered:
        written = answer.text + "".join(call.name + call.arguments for call in answer.tool_calls)
        written_bytes = len(written.encode(errors="replace")) + answer.reasoning_bytes
        written_tokens = min(math.ceil(written_bytes / _BYTES_PER_TOKEN), max_output_tokens)
        # A stream that broke may have told its usage only at its start.
        usage = usage.model_copy(
            update={
                "input_tokens": usage.input_tokens or size.likely_tokens,
                "output_tokens": usage.output_tokens or written_tokens,
            }
        )
    if answer.service_tier and not usage.service_tier:
        usage = usage.model_copy(update={"service_tier": answer.service_tier})
    usage = _with_what_was_asked(usage, tier, size)
    return _charge(tier, usage, answer.timing.inference_ms, unmetered, at)


def _charge(
    tier: Tier, usage: Usage, busy_ms: float, unmetered: str | None, at: datetime | None
) -> Charge:
    """`unmetered` says why the usage is not the server's own, final count."""
    at = at or datetime.now(UTC)
    doubts = [unmetered] if unmetered else []
    if price := tier.price_at(at):
        rates = stored_rates(price)
    else:
        listing = tier.listing()
        price = listing.price(at, usage.input_tokens, usage.service_tier)
        rates = stored_rates(price) | listing.source(usage.service_tier)
        doubts += listing.doubts
    if price.is_hardware:
        is_shared = not tier.has_workers or tier.machine is not None
        return charge_for_time(price, rates, usage, busy_ms, doubts + [SHARED_MACHINE] * is_shared)
    charge = charge_for_usage(price, rates, usage, doubts)
    assert charge
    return replace(charge, is_metered=not unmetered)
