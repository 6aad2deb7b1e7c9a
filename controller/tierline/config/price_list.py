"""Providers' list prices, from genai-prices. It is slow to load, so import this only on need."""

import re
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cache, cached_property, lru_cache
from typing import Any
from urllib.parse import urlsplit

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices

from tierline.config.prices import Price

# A call is billed for these too, and a Price cannot hold them.
_OTHER_CHARGES = ("requests_kcount", "output_reasoning_mtok", "output_citation_mtok")
# Our name for each kind of token and each server's tool, and the catalogue's.
_TOKEN_RATES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "audio_input": "input_audio_mtok",
    "cached_audio": "cache_audio_read_mtok",
    "audio_output": "output_audio_mtok",
    "image_input": "input_image_mtok",
    "image_output": "output_image_mtok",
    "video_input": "input_video_mtok",
}
_TOOL_RATES = {"web_search": "web_searches_kcount", "file_search": "storage_searches_kcount"}
# The catalogue has the rates of each provider's global service. Keeping a call in one region
# costs a tenth more. Anthropic's replies name the region; elsewhere only the address tells.
_REGIONAL_MULTIPLIER = Decimal("1.1")
_REGIONAL_HOST = re.compile(
    r"\w+\.api\.openai\.com|(?!global-)[\w-]+-aiplatform\.googleapis\.com"
    r"|aiplatform\.\w+\.rep\.googleapis\.com"
)
_SAME_IN_EVERY_REGION = re.compile("gemini-[12]|claude-3")
_REGIONAL_DOUBT = "the catalogue has no regional rates, so a tenth is added to the global ones"


@dataclass(frozen=True, eq=False)
class Listing:
    """One model at one provider."""

    provider_id: str
    model: ModelInfo
    is_own: bool
    """False for a model that the catalogue has only under its maker."""
    is_regional: bool

    @cached_property
    def service_tiers(self) -> frozenset[str]:
        conditions = (variant.when for variant in self.model.price_variants or [])
        return frozenset(when["service_tier"] for when in conditions if "service_tier" in when)

    @property
    def doubts(self) -> list[str]:
        return [_REGIONAL_DOUBT] if self.is_regional else []

    def source(self, service_tier: str | None) -> dict[str, str]:
        return {
            "source": f"genai-prices {genai_prices.__version__}",
            "provider": self.provider_id,
            "model": self.model.id,
        } | ({"service_tier": service_tier} if service_tier else {})

    def price(
        self, at: datetime, input_tokens: int, service_tier: str | None, *, or_fewer: bool = False
    ) -> Price:
        """`or_fewer` gives the dearest rates up to this size: a few lists fall as size grows."""
        minute = at.replace(second=0, microsecond=0)
        # Past a size tier's start, every token is at that tier's rate.
        passed = [start for start in self._size_tiers if input_tokens > start]
        return _price(self, minute, max(passed, default=-1) + 1, service_tier, or_fewer)

    @cached_property
    def _size_tiers(self) -> set[int]:
        variants = [variant.prices for variant in self.model.price_variants or []]
        rates = (rate for each in _periods(self.model) + variants for rate in vars(each).values())
        return {t.start for rate in rates if isinstance(rate, TieredPrices) for t in rate.tiers}


@lru_cache(maxsize=4096)
def _price(
    listing: Listing, minute: datetime, input_tokens: int, service_tier: str | None, or_fewer: bool
) -> Price:
    # The catalogue files batch under `processing`, and Anthropic's fast mode under `speed`.
    conditions = [
        variant.when
        for variant in listing.model.price_variants or []
        if list(variant.when.values()) == [service_tier]
        and (variant.constraint is None or variant.constraint.active(minute))
    ]
    listed = listing.model.get_prices(minute, conditions[0] if conditions else None)

    def rate(key: str, multiplier: Decimal | int = 1) -> Decimal | None:
        given = getattr(listed, key)
        if isinstance(given, TieredPrices):
            passed = [given.base, *(t.price for t in given.tiers if input_tokens > t.start)]
            given = max(passed) if or_fewer else passed[-1]
        return None if given is None else Decimal(given * multiplier)

    multiplier = _REGIONAL_MULTIPLIER if listing.is_regional else 1
    rates = {kind: rate(key, multiplier) for kind, key in _TOKEN_RATES.items()}
    rates |= {side: rates[side] or Decimal(0) for side in ("input", "output")}
    if listing.provider_id == "google" and rates["audio_input"] is None:
        # Google lists a rate for audio only where it differs.
        rates["audio_input"] = rates["input"]
    fees = {tool: rate(key) for tool, key in _TOOL_RATES.items()}
    is_known = service_tier and conditions and listing.is_own
    is_anthropic = listing.provider_id == "anthropic"
    keys: dict[str, Any] = {f"{kind}_usd_per_mtok": usd for kind, usd in rates.items()}
    return Price.model_construct(
        server_tool_usd={tool: usd / 1000 for tool, usd in fees.items() if usd is not None},
        # The rates above are that service tier's already.
        service_tier_multipliers={service_tier: Decimal(1)} if is_known and service_tier else None,
        region_multipliers={"us": _REGIONAL_MULTIPLIER} if is_anthropic else None,
        **keys,
    )


@cache
def find_listing(
    model_name: str, provider_id: str | None, host_url: str, is_input_only: bool = False
) -> Listing:
    """Raises LookupError, with a reason for the user. An embedding has no output to price."""
    provider_id = provider_id or provider_of(url=host_url)
    if provider_id is None:
        raise LookupError("genai-prices knows no provider at its `base_url`")
    snapshot = get_snapshot()
    try:
        # Given the model's name, it would price a model of your own as somebody's hosted one.
        provider = snapshot.find_provider(None, provider_id, None)
    except LookupError:
        raise LookupError(f"genai-prices knows no provider '{provider_id}'") from None
    model = provider.find_model(model_name.lower(), all_providers=snapshot.providers)
    if model is None:
        raise LookupError(f"genai-prices knows no model '{model_name}' at {provider.id}")
    if not _is_priced_by_the_token(model, is_input_only):
        raise LookupError(f"{provider.id} does not bill '{model_name}' by input and output alone")
    is_regional = bool(
        _REGIONAL_HOST.fullmatch(urlsplit(host_url).hostname or "")
        and not _SAME_IN_EVERY_REGION.match(model.id)
    )
    return Listing(provider.id, model, any(model is own for own in provider.models), is_regional)


def provider_of(
    *, url: str | None = None, name: str | None = None, model: str | None = None
) -> str | None:
    """The id of the provider at a URL, with a name, or that makes a model."""
    if url and (urlsplit(url).hostname or "").endswith(".api.openai.com"):
        return "openai"
    try:
        return get_snapshot().find_provider(model and model.lower(), name, url).id
    except LookupError:
        return None


def _periods(model: ModelInfo) -> list[ModelPrice]:
    prices = model.prices
    return [prices] if isinstance(prices, ModelPrice) else [each.prices for each in prices]


def _is_priced_by_the_token(model: ModelInfo, is_input_only: bool) -> bool:
    periods = _periods(model)
    if any(getattr(rates, key) for rates in periods for key in _OTHER_CHARGES):
        return False
    # An empty price may mean "unknown", which must not be booked as free.
    return model.id.endswith(":free") or (
        bool(periods)
        and all(rates.input_mtok is not None for rates in periods)
        and (is_input_only or all(rates.output_mtok is not None for rates in periods))
    )
