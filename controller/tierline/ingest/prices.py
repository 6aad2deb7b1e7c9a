"""Prices an ingested call: as it reports, as a configured tier, or from the catalogue."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from tierline.config.model import Config
from tierline.config.prices import Price
from tierline.config.tier import RemoteTier, Tier
from tierline.ingest.conventions import Work
from tierline.steps.attempts import Charge
from tierline.steps.rates import (
    SHARED_MACHINE,
    STANDARD_SERVICE,
    charge_for_time,
    charge_for_usage,
    stored_rates,
)
from tierline.wire.usage import with_search

if TYPE_CHECKING:
    from tierline.config.price_list import Listing

NO_PRICE = "its model has no price"
NO_USAGE = "its span has no usage"
_CUT = "it failed after a model may have worked on it"
_BLIND = "its tracing library does not report cached tokens"
_FIGURED = "its cost is the tracing library's own reckoning"
_SNAPSHOT = re.compile(r"[-@](20\d\d-?\d\d-?\d\d|[01]\d[0-3]\d)$")
_PRIVATE_ENDINGS = (".local", ".localhost", ".internal", ".svc", ".lan", ".home.arpa", ".test")
_OWN_SERVERS = re.compile(r"ollama|vllm|sglang|tgi|llama[._-]?cpp|lm[._-]?studio|mlc|local")
_CATALOGUE_IDS = {
    "az": "azure",
    "gcp": "google",
    "x_ai": "x-ai",
}
# Tierline's own calls name their provider by its host, and a bill is matched with both.
_HOSTS = {
    "openai": "api.openai.com",
    "anthropic": "api.anthropic.com",
    "mistral": "api.mistral.ai",
    "openrouter": "openrouter.ai",
}


@dataclass(frozen=True, eq=False)
class Seller:
    provider: str | None
    model: str | None
    tier_name: str | None = None
    tier: Tier | None = None
    machine: str | None = None
    listing: "Listing | None" = None

    @cached_property
    def columns(self) -> dict[str, str]:
        named = {
            "tier": self.tier_name,
            "provider": self.provider,
            "model": self.model,
            "region": self.tier.region if self.tier else None,
            "machine": self.machine,
        }
        return {name: value for name, value in named.items() if value}


class Prices:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._seller = lru_cache(maxsize=4096)(self._find_seller)

    def seller(self, work: Work) -> Seller:
        names = tuple(name for name in (work.model, work.response_model) if name)
        return self._seller(names, work.provider, work.host, work.port, work.role != "chat")

    def _find_seller(
        self,
        names: tuple[str, ...],
        provider: str | None,
        host: str | None,
        port: int | None,
        is_input_only: bool,
    ) -> Seller:
        listing = _listing(names, provider, host, is_input_only)
        ranked = [
            (rank, name)
            for name, tier in self._config.tiers.items()
            if (rank := _likeness(tier, names, host, port))
            # A model that one also runs oneself costs no machine time at a provider.
            and not (tier.is_hardware and listing and host and host != tier.provider)
        ]
        if ranked:
            name = max(ranked, key=lambda pair: pair[0])[1]
            tier = self._config.tiers[name]
            listing = None if tier.price or tier.machine else tier.listing()
            machine = self._config.machine_of(name)
            return Seller(tier.provider, tier.model, name, tier, machine, listing)
        if listing:
            provider = _HOSTS.get(listing.provider_id, listing.provider_id)
        return Seller(host or provider, names[0] if names else None, listing=listing)


def charge_of(seller: Seller, work: Work, at_us: int, busy_ms: float) -> dict[str, Any]:
    """Columns of `tierline.charges`, but for the tokens."""
    usage = with_search(work.usage, work.model or "")
    is_cut = work.detail("is_cut")
    price, rates, doubts = None, {}, [_CUT] if is_cut else []
    if seller.listing and work.tokens:
        at = datetime.fromtimestamp(at_us // 10**6, UTC)
        price = seller.listing.price(at, usage.input_tokens, usage.service_tier)
        rates = stored_rates(price) | seller.listing.source(usage.service_tier)
        doubts += seller.listing.doubts
    elif seller.tier and (work.tokens or seller.machine):
        price, rates = _written_price(seller, at_us // 60_000_000)
    if price and price.is_hardware:
        return _columns(charge_for_time(price, rates, usage, busy_ms, [SHARED_MACHINE]))
    if work.detail("is_blind_to_cache") and price and price.cached_input_usd_per_mtok is not None:
        doubts += [] if usage.cached_input_tokens or usage.cache_write_tokens else [_BLIND]
    charge = charge_for_usage(price, rates, usage, doubts)
    if (figured := work.detail("figured_usd")) and _is_better(Decimal(figured), charge, seller):
        charge = Charge("model", "estimated", Decimal(figured), doubt=_FIGURED)
    if charge:
        return _columns(charge)
    why = NO_PRICE if work.tokens else _CUT if is_cut else NO_USAGE
    return {"kind": "model", "basis": "unpriced", "doubt": why}


def fee_of(tool: Work) -> dict[str, Any]:
    if charge := charge_for_usage(None, {}, tool.usage):
        return _columns(charge) | {"kind": "tool"}
    why = "it is a tool that reports tokens, but no model and no cost"
    return {"kind": "tool", "basis": "unpriced", "doubt": why}


def _is_better(figured_usd: Decimal, charge: Charge | None, seller: Seller) -> bool:
    """A library saw the whole reply, so a higher list price of its own has a fee that we lack."""
    if charge is None:
        return True
    is_standard = charge.usage and charge.usage.service_tier in STANDARD_SERVICE
    is_higher = figured_usd > charge.cost_usd * Decimal("1.01")
    return bool(seller.listing and charge.price and is_standard and is_higher)


def _columns(charge: Charge) -> dict[str, Any]:
    names = ("kind", "basis", "cost_usd", "price", "busy_ms", "doubt")
    return {name: value for name in names if (value := getattr(charge, name)) is not None}


@lru_cache(maxsize=4096)
def _written_price(seller: Seller, epoch_minute: int) -> tuple[Price, dict[str, Any]]:
    price = seller.tier and seller.tier.price_at(datetime.fromtimestamp(epoch_minute * 60, UTC))
    assert price
    return price, stored_rates(price)


def _likeness(
    tier: Tier, names: tuple[str, ...], host: str | None, port: int | None
) -> tuple[bool, bool, bool] | None:
    """None for a tier with another model. Among those with this one, the address decides."""
    remote = tier if isinstance(tier, RemoteTier) else None
    ours = {name.lower() for name in (tier.model, remote and remote.price_model) if name}
    theirs = {name.lower() for name in names}
    if not ours & (theirs | set(map(_bare, theirs))) and not theirs & set(map(_bare, ours)):
        return None
    is_there = host == tier.provider
    own_port = urlsplit(remote.base_url).port if remote else None
    return is_there, is_there and port == own_port, bool(ours & theirs)


def _bare(name: str) -> str:
    return _SNAPSHOT.sub("", name.rpartition("/")[2])


def _listing(
    names: tuple[str, ...], provider: str | None, host: str | None, is_input_only: bool
) -> "Listing | None":
    provider = provider and provider.lower()
    prefixes = [name.partition("/")[0].lower() for name in names if "/" in name]
    if not names or _is_private(host) or any(map(_OWN_SERVERS.search, [provider or "", *prefixes])):
        return None
    from tierline.config.price_list import find_listing, provider_of

    url = f"https://{host}/" if host else ""
    at_host = url and provider_of(url=url)
    # The seller comes first, as in azure.ai.openai or vertex.anthropic.messages.
    seller = provider and provider.partition(".")[0]
    named = seller and provider_of(name=_CATALOGUE_IDS.get(seller, seller))
    named = named or (provider and provider_of(name=provider))
    # The answer names the snapshot, which may have a price of its own.
    for name in reversed(names):
        prefix, _, rest = name.partition("/")
        tries = [(at_host or named, name), (at_host or named, rest)]
        # Frameworks give their own name as the provider. `openai` may mean any server's protocol.
        if not host and named != "openai":
            tries.append(
                (provider_of(name=prefix), rest) if rest else (provider_of(model=name), name)
            )
            # The catalogue does not tell OpenAI's embeddings by their names.
            tries += [("openai", name)] if is_input_only else []
        for provider_id, model in tries:
            if provider_id and model:
                with suppress(LookupError):
                    # Past its cache, which has no bound.
                    return find_listing.__wrapped__(model, provider_id, url, is_input_only)
    return None


def _is_private(host: str | None) -> bool:
    if not host:
        return False
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_ENDINGS)
    return True
