"""The keys that tiers share in tierline.yaml. Each engine adds its own, in `tierline.engines`."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from tierline.base.durations import Seconds
from tierline.base.validation import Name, Strict
from tierline.config.prices import PRICE_FORMS, Price, Prices, by_the_hour, in_force
from tierline.wire.model import RESERVED_PARAMS, Drafts, Engine

if TYPE_CHECKING:
    from tierline.config.price_list import Listing

_RESERVED_HEADERS = ("host", "content-type", "content-length", "transfer-encoding", "connection")
_CREDENTIAL = re.compile(r"(auth(orization)?|key|token|secret|password|cookie)$", re.IGNORECASE)


def _is_http(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write a full address, such as http://127.0.0.1:8000/v1")
    return url


def _is_variable_name(name: str) -> str:
    # The value stays out of the message, since it may be the secret itself.
    if not name.isidentifier():
        raise ValueError("give the name of the variable that holds the key, not the key")
    return name


def _is_header_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise ValueError("a header's name has only letters, digits and dashes")
    if name.lower() in _RESERVED_HEADERS:
        raise ValueError(f"Tierline sets `{name}` itself; remove it")
    return name


def _hold_no_secret(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if _CREDENTIAL.search(name):
            raise ValueError(
                f"`{name}` looks like a secret, and the config is stored; "
                "under `headers_env`, give the name of a variable that holds it"
            )
        if not (value.isascii() and value.isprintable() and value == value.strip()):
            raise ValueError(f"`{name}` has a character that no header may hold; remove it")
    return headers


HeaderName = Annotated[str, AfterValidator(_is_header_name)]
HttpAddress = Annotated[str, AfterValidator(_is_http)]
VariableName = Annotated[str, AfterValidator(_is_variable_name)]


@dataclass(frozen=True)
class Credentials:
    """The values of a tier's `api_key_env` and `headers_env`."""

    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


class Tier(Strict):
    """Code asks a tier what it is or can do, and never which engine it has."""

    has_workers: ClassVar[bool] = False
    """Served by a pool of Tierline's own model workers, and not by someone's server."""
    is_learned: ClassVar[bool] = False
    """Its model only embeds a text, and a classifier that Tierline has trained answers."""

    engine: str
    model: Name
    region: Name | None = None
    """Any name. A tier with none gets no data that has a class."""
    price: Prices | None = None
    """Required, unless the tier has a `machine` or the catalogue has its model."""
    machine: Name | None = None
    """In place of a price: the entry of `machines` that it runs on."""
    context_tokens: PositiveInt | None = None
    """Larger prompts pass the tier over. On llama.cpp, by default the model's own, up to 8,192."""
    max_output_tokens: PositiveInt | None = None
    """Lowers any step's cap."""
    images: bool = False
    """Whether it takes images. Local models do not."""
    params: dict[str, JsonValue] = {}
    """Sent with each request, such as `temperature`."""
    timeout: Seconds = 300
    """For one whole call, its wait in a queue included."""
    retries: int = Field(default=3, ge=0, le=20)
    """After a passing fault. Waits double from 0.5 s, or follow `Retry-After` up to 60 s."""
    instances: PositiveInt = 1
    """Model workers that `tierline up` starts, or servers behind `base_url`."""
    max_queue_depth: PositiveInt | None = None
    """Calls in flight for each instance, past which steps go elsewhere."""
    max_concurrency: PositiveInt | None = None
    """Calls in flight, past which steps wait or take a fallback."""
    max_requests_per_minute: PositiveInt | None = None
    """Calls are spread out, so that each second gets a sixtieth, rounded up."""
    max_tokens_per_minute: PositiveInt | None = None
    """A call counts as its estimated input plus its output cap."""
    # The config sets both.
    _zone: tzinfo = UTC
    _machines_price: list[Price] | None = None

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        self._check_keys()
        if reserved := sorted(RESERVED_PARAMS.intersection(self.params)):
            raise ValueError(f"Tierline sets `{reserved[0]}` itself; remove it from `params`")
        if self.machine:
            if self.price or self._names_a_listing:
                raise ValueError("its `machine` has the price; remove the tier's own")
        elif self.price is None:
            try:
                self.listing()
            except LookupError as error:
                why = f" ({error})" if str(error) else ""
                raise ValueError(
                    f"this tier has no price{why}; add `price:` with {PRICE_FORMS}"
                ) from None
        elif self._names_a_listing:
            raise ValueError(
                "`price` is used as written; remove `price_provider` and `price_model`"
            )
        return self

    def _check_keys(self) -> None:
        """For keys that must agree. Raises ValueError, before a price is looked up with them."""

    @property
    def _names_a_listing(self) -> bool:
        return False

    def listing(self) -> "Listing":
        """The provider's list prices, for a tier with no `price`. Raises LookupError."""
        raise LookupError

    @property
    @abstractmethod
    def provider(self) -> str:
        """Who serves it, as the ledger stores it."""

    @property
    def is_hardware(self) -> bool:
        return bool(self.machine or (self.price and self.price[0].is_hardware))

    @property
    def is_billed_by_worker(self) -> bool:
        """Rented for as long as each model worker lives. Other hardware costs around the clock."""
        is_rented = all(price.usd_per_hour is not None for price in self.price or [])
        return self.has_workers and self.price is not None and is_rented

    @property
    def waives_empty_answers(self) -> bool:
        """Its provider sends the bill itself, so a cost of 0 for no answer can be believed."""
        return False

    def price_at(self, at: datetime) -> Price | None:
        """By the hour or by the token; None where the catalogue has it."""
        prices = self.price or self._machines_price
        if prices and len(prices) == 1 and prices[0].purchase_usd is None:
            return prices[0]
        return in_force(by_the_hour(prices), at.astimezone(self._zone).date()) if prices else None

    def identity(self, weights: str | None) -> dict[str, Any]:
        """What decides this tier's answers; prices and limits do not."""
        return {
            "engine": self.engine,
            "provider": self.provider,
            "model": self.model,
            "weights": weights,
            "params": self.params,
        }


class WorkerTier(Tier):
    """Its model runs in Tierline's model workers, which runners reach through the broker."""

    has_workers = True

    threads: PositiveInt | None = None
    """For each model worker. By default a share of the cores, or 1 for a learned tier."""
    unload_after: Seconds | None = None
    """A model worker that has been idle this long frees its memory, until it is needed again."""
    keep_warm: NonNegativeInt = 0
    """Workers of the pool that stay loaded all the same."""

    def _check_keys(self) -> None:
        if self.images:
            raise ValueError(f"the {self.engine} engine takes no images; remove `images`")
        if self.keep_warm and self.unload_after is None:
            raise ValueError(
                "without `unload_after` every worker stays loaded; add it, or remove `keep_warm`"
            )

    @property
    def provider(self) -> str:
        return "llama.cpp"


class RemoteTier(Tier):
    """Its model is on a server, which runners call themselves."""

    base_url: Annotated[HttpAddress, BeforeValidator(lambda url: url or "")] = ""
    """The server's address, which is required. Redirects are not followed."""
    api_key_env: VariableName | None = None
    """The variable that holds its key."""
    headers: Annotated[dict[HeaderName, str], AfterValidator(_hold_no_secret)] = {}
    headers_env: dict[HeaderName, VariableName] = {}
    """Headers that are secrets, each with the variable that holds its value."""
    max_tokens_per_image: PositiveInt = 6000
    """What a budget holds for each image. Raise it for a model that bills more."""
    price_provider: Name | None = None
    """Whose list prices apply, where `base_url` is a gateway."""
    price_model: Name | None = None
    """The catalogue's name for the model, where `model` is an alias."""

    def _check_keys(self) -> None:
        if not self.base_url:
            raise ValueError("add `base_url`, such as https://api.openai.com/v1")

    @abstractmethod
    def connect(self, credentials: Credentials, drafts: Drafts | None = None) -> Engine:
        """Sends nothing yet. Every command reads the config, so import a slow SDK only here."""

    @abstractmethod
    def check(self, credentials: Credentials) -> None:
        """For `tierline doctor`, with no call that is billed.

        Raises EngineError: `unauthorised` for the key, or another code for the address.
        """

    @property
    def provider(self) -> str:
        return urlsplit(self.base_url).hostname or ""

    @property
    def is_hosted(self) -> bool:
        """Its address may be that of a provider with list prices."""
        return self.base_url.startswith("https:")

    @property
    def _names_a_listing(self) -> bool:
        return bool(self.price_provider or self.price_model)

    def listing(self) -> "Listing":
        if not (self.price_provider or self.is_hosted):
            raise LookupError
        from tierline.config.price_list import find_listing

        return find_listing(self.price_model or self.model, self.price_provider, self.base_url)
