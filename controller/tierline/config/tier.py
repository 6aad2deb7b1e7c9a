"""A tier's keys in tierline.yaml."""

import re
from datetime import UTC, datetime, tzinfo
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from tierline.base.durations import Seconds
from tierline.base.validation import Name, Strict
from tierline.config.prices import PRICE_FORMS, Price, Prices, by_the_hour, in_force

if TYPE_CHECKING:
    from tierline.config.price_list import Listing

DialectName = Literal[
    "generic",
    "openai",
    "azure",
    "openrouter",
    "vllm",
    "sglang",
    "tgi",
    "ollama",
    "llama.cpp",
    "mlc",
]

_ENGINE_KEYS = {
    "openai": (
        "base_url",
        "api_key_env",
        "headers",
        "headers_env",
        "api_version",
        "dialect",
        "metrics_url",
        "max_tokens_per_image",
        "price_provider",
        "price_model",
    ),
    "llama.cpp": ("threads", "unload_after", "keep_warm"),
}
# An embedding model samples nothing, writes nothing, and reads a text of any length.
_NOT_FOR_LEARNED = ("params", "context_tokens", "max_output_tokens")
_DIALECTS_BY_DOMAIN: dict[str, DialectName] = {
    "api.openai.com": "openai",
    "openai.azure.com": "azure",
    "cognitiveservices.azure.com": "azure",
    "services.ai.azure.com": "azure",
    "openrouter.ai": "openrouter",
}
_DIALECTS_WITH_METRICS = ("vllm", "sglang", "tgi", "llama.cpp")
_SELF_HOSTED_DIALECTS = (*_DIALECTS_WITH_METRICS, "ollama", "mlc")
# Set through `params`, these would lift the output cap or change what is read and billed.
RESERVED_PARAMS = frozenset(
    {
        "model",
        "messages",
        "stream",
        "n",
        "max_tokens",
        "max_completion_tokens",
        "n_predict",
        "tools",
    }
)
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


class Tier(Strict):
    engine: Literal["llama.cpp", "openai", "learned"]
    model: Name
    region: Name | None = None
    price: Prices | None = None
    machine: Name | None = None
    """In place of a price: the entry of `machines` that it runs on."""
    price_provider: Name | None = None
    price_model: Name | None = None
    context_tokens: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    images: bool = False
    max_tokens_per_image: PositiveInt = 6000
    params: dict[str, JsonValue] = {}
    timeout: Seconds = 300
    retries: int = Field(default=3, ge=0, le=20)
    base_url: HttpAddress | None = None
    api_key_env: VariableName | None = None
    headers: Annotated[dict[HeaderName, str], AfterValidator(_hold_no_secret)] = {}
    headers_env: dict[HeaderName, VariableName] = {}
    """Headers that are secrets, each with the variable that holds its value."""
    api_version: Name | None = None
    dialect: DialectName | None = None
    metrics_url: HttpAddress | None = None
    threads: PositiveInt | None = None
    instances: PositiveInt = 1
    unload_after: Seconds | None = None
    """A model worker that has been idle this long frees its memory, until it is needed again."""
    keep_warm: NonNegativeInt = 0
    """Workers of the pool that stay loaded all the same."""
    max_queue_depth: PositiveInt | None = None
    max_concurrency: PositiveInt | None = None
    max_requests_per_minute: PositiveInt | None = None
    max_tokens_per_minute: PositiveInt | None = None
    # The config sets both.
    _zone: tzinfo = UTC
    _machines_price: list[Price] | None = None

    @model_validator(mode="after")
    def _fits_its_engine(self) -> Self:
        runs_on = "llama.cpp" if self.has_workers else self.engine
        for engine, keys in _ENGINE_KEYS.items():
            for key in keys:
                if engine != runs_on and key in self.model_fields_set:
                    raise ValueError(f"`{key}` is for the {engine} engine only; remove it")
        for key in _NOT_FOR_LEARNED:
            if self.engine == "learned" and getattr(self, key):
                raise ValueError(f"the learned engine takes no `{key}`; remove it")
        if self.engine == "openai" and self.base_url is None:
            raise ValueError("add `base_url`, such as https://api.openai.com/v1")
        if self.has_workers and self.images:
            raise ValueError(f"the {self.engine} engine takes no images; remove `images`")
        if self.keep_warm and self.unload_after is None:
            raise ValueError(
                "without `unload_after` every worker stays loaded; add it, or remove `keep_warm`"
            )
        if reserved := sorted(RESERVED_PARAMS.intersection(self.params)):
            raise ValueError(f"Tierline sets `{reserved[0]}` itself; remove it from `params`")
        return self

    @model_validator(mode="after")
    def _fits_its_dialect(self) -> Self:
        dialect = self.dialect_name
        if self.api_version and dialect != "azure":
            raise ValueError("`api_version` is for Azure only; remove it, or add `dialect: azure`")
        if self.metrics_url and dialect not in _DIALECTS_WITH_METRICS:
            known = ", ".join(_DIALECTS_WITH_METRICS)
            raise ValueError(f"`metrics_url` needs a `dialect` with metrics; use one of: {known}")
        if dialect == "ollama" and self.context_tokens is None:
            raise ValueError(
                "Ollama cuts a long prompt without saying so; "
                "add `context_tokens`, equal to its OLLAMA_CONTEXT_LENGTH"
            )
        return self

    @model_validator(mode="after")
    def _is_priced(self) -> Self:
        if self.machine:
            if self.price or self.price_provider or self.price_model:
                raise ValueError("its `machine` has the price; remove the tier's own")
        elif self.price is None:
            try:
                self.listing()
            except LookupError as error:
                why = f" ({error})" if str(error) else ""
                raise ValueError(
                    f"this tier has no price{why}; add `price:` with {PRICE_FORMS}"
                ) from None
        elif self.price_provider or self.price_model:
            raise ValueError(
                "`price` is used as written; remove `price_provider` and `price_model`"
            )
        return self

    def listing(self) -> "Listing":
        """The provider's list prices, for a tier with no `price`. Raises LookupError."""
        base_url = self.base_url or ""
        is_hosted = base_url.startswith("https:") and self.dialect not in _SELF_HOSTED_DIALECTS
        if not (self.price_provider or is_hosted):
            raise LookupError
        from tierline.config.price_list import find_listing

        return find_listing(self.price_model or self.model, self.price_provider, base_url)

    @property
    def has_workers(self) -> bool:
        """Served by a pool of Tierline's own model workers, and not by someone's server."""
        return self.engine != "openai"

    @property
    def is_hardware(self) -> bool:
        return bool(self.machine or (self.price and self.price[0].is_hardware))

    @property
    def is_billed_by_worker(self) -> bool:
        """Rented for as long as each model worker lives. Other hardware costs around the clock."""
        is_rented = all(price.usd_per_hour is not None for price in self.price or [])
        return self.has_workers and self.price is not None and is_rented

    def price_at(self, at: datetime) -> Price | None:
        """By the hour or by the token; None where the catalogue has it."""
        prices = self.price or self._machines_price
        return in_force(by_the_hour(prices), at.astimezone(self._zone).date()) if prices else None

    @property
    def dialect_name(self) -> DialectName:
        host = f".{self.provider}"
        guesses = (name for end, name in _DIALECTS_BY_DOMAIN.items() if host.endswith(f".{end}"))
        return self.dialect or next(guesses, "generic")

    @property
    def provider(self) -> str:
        return urlsplit(self.base_url or "").hostname or "llama.cpp"

    def identity(self, weights: str | None) -> dict[str, Any]:
        """What decides this tier's answers; prices and limits do not."""
        return {
            "engine": self.engine,
            "provider": self.provider,
            "model": self.model,
            "weights": weights,
            "params": self.params,
        }
