"""Prices in tierline.yaml. Wherever one stands, a list of them with dates may."""

from collections.abc import Sequence
from datetime import date, timedelta
from decimal import Decimal
from itertools import pairwise
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from tierline.base.validation import Name, Strict, Usd, rounded
from tierline.wire.usage_names import TOKEN_PARTS

PRICE_FORMS = "`{usd_per_hour: 0.08}` or `{input_usd_per_mtok: 2, output_usd_per_mtok: 8}`"

Multiplier = Annotated[Decimal, Field(gt=0, le=100, allow_inf_nan=False), AfterValidator(rounded)]

_DAYS_PER_YEAR = 365
# The keys that each form needs, and those that it may add.
_FORMS: list[tuple[set[str], set[str]]] = [
    ({"usd_per_hour"}, set()),
    ({"purchase_usd", "lifetime_years"}, {"running_usd_per_hour"}),
    (
        {"input_usd_per_mtok", "output_usd_per_mtok"},
        {f"{kind}_usd_per_mtok" for kind in ("cached_input", "cache_write", *TOKEN_PARTS)}
        | {"server_tool_usd", "service_tier_multipliers", "region_multipliers"},
    ),
]


class _Dated(Strict):
    first_day: date | None = Field(default=None, alias="from")
    """In the config's time zone. The first price of a list also holds before its date."""


class Price(_Dated):
    """Give `usd_per_hour`, or a purchase and its lifetime, or rates for a million tokens.

    By the token, the input and output rates are required, and reasoning is output. Other rates
    default to those, or to twice the input rate for a long cache write. A charge is an estimate
    if it lacks a fee, a multiplier, or the rate for such a write, for audio or for image output.
    """

    usd_per_hour: Usd | None = None
    purchase_usd: Usd | None = None
    lifetime_years: Annotated[Decimal, Field(ge=Decimal("0.01"), le=100)] | None = None
    running_usd_per_hour: Usd | None = None
    input_usd_per_mtok: Usd | None = None
    cached_input_usd_per_mtok: Usd | None = None
    cache_write_usd_per_mtok: Usd | None = None
    output_usd_per_mtok: Usd | None = None
    cache_write_1h_usd_per_mtok: Usd | None = None
    cache_write_12h_usd_per_mtok: Usd | None = None
    audio_input_usd_per_mtok: Usd | None = None
    cached_audio_usd_per_mtok: Usd | None = None
    audio_output_usd_per_mtok: Usd | None = None
    image_input_usd_per_mtok: Usd | None = None
    image_output_usd_per_mtok: Usd | None = None
    video_input_usd_per_mtok: Usd | None = None
    server_tool_usd: dict[Name, Usd] | None = None
    """For each use of a tool that the provider runs, such as `web_search`."""
    service_tier_multipliers: dict[Name, Multiplier] | None = None
    """Of every token rate, by the service tier that a reply names, such as `flex`."""
    region_multipliers: dict[Name, Multiplier] | None = None
    """Of every token rate, by the region that a reply names, such as `us`."""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        given = {name for name, value in self if value is not None} - {"first_day"}
        if not any(needed <= given <= needed | optional for needed, optional in _FORMS):
            owned = "`{purchase_usd: 6000, lifetime_years: 3, running_usd_per_hour: 0.05}`"
            is_owned = given & {"purchase_usd", "lifetime_years", "running_usd_per_hour"}
            raise ValueError(
                "a price is by the hour or by the token; "
                f"write {owned if is_owned else PRICE_FORMS}"
            )
        return self

    @property
    def is_hardware(self) -> bool:
        return self.input_usd_per_mtok is None

    def rate(self, kind: str) -> Decimal | None:
        """Dollars for a million tokens of a kind, such as `input` or `audio_output`."""
        rate: Decimal | None = getattr(self, f"{kind}_usd_per_mtok")
        return rate


class HumanRate(_Dated):
    usd_per_hour: Usd


D = TypeVar("D", bound=_Dated)


def in_force(listed: Sequence[D], day: date) -> D:
    begun = (entry for entry in reversed(listed) if entry.first_day and entry.first_day <= day)
    return next(begun, listed[0])


def by_the_hour(prices: Sequence[Price]) -> list[Price]:
    """Each purchase is spread over its lifetime. With a date, only running costs follow that."""
    spread = []
    for price, following in zip(prices, [*prices[1:], None], strict=True):
        if price.purchase_usd is None or price.lifetime_years is None:
            spread.append(price)
            continue
        lifetime_days = round(price.lifetime_years * _DAYS_PER_YEAR)
        running_usd = price.running_usd_per_hour or Decimal(0)
        # The first price also holds before its date, but nothing is written off until then.
        rates: dict[date | None, Decimal] = {} if spread else {None: running_usd}
        rates[price.first_day] = round(price.purchase_usd / lifetime_days / 24 + running_usd, 12)
        if price.first_day:
            paid_off = price.first_day + timedelta(days=lifetime_days)
            if not (following and following.first_day and following.first_day <= paid_off):
                rates[paid_off] = running_usd
        spread += [Price.model_construct(first_day=d, usd_per_hour=usd) for d, usd in rates.items()]
    return spread


def _in_date_order(listed: list[D]) -> list[D]:
    if not listed:
        raise ValueError("the list is empty; add a price")
    for earlier, later in pairwise(listed):
        if later.first_day is None or (earlier.first_day or date.min) >= later.first_day:
            raise ValueError("give each price after the first a later `from`, such as 2027-01-01")
    return listed


def _read_prices(given: Any) -> list[Price]:
    if not isinstance(given, list):
        return [Price.model_validate(given)]
    prices = _in_date_order(TypeAdapter(list[Price]).validate_python(given))
    if len({price.is_hardware for price in prices}) > 1:
        raise ValueError("the list mixes prices by the hour and by the token; use a new tier")
    return prices


def _read_human_rates(given: Any) -> list[HumanRate]:
    if not isinstance(given, list):
        return [HumanRate(usd_per_hour=TypeAdapter(Usd).validate_python(given))]
    return _in_date_order(TypeAdapter(list[HumanRate]).validate_python(given))


# Not unions, whose errors would name both of their branches.
Prices = Annotated[
    list[Price], PlainValidator(_read_prices, json_schema_input_type=Price | list[Price])
]
HumanRates = Annotated[
    list[HumanRate], PlainValidator(_read_human_rates, json_schema_input_type=Usd | list[HumanRate])
]


class Machine(Strict):
    """Hardware that is billed around the clock, and that several tiers may share."""

    price: Prices
    instances: NonNegativeInt = Field(default=1, le=10**6)

    @model_validator(mode="after")
    def _is_priced_by_time(self) -> Self:
        if not self.price[0].is_hardware:
            raise ValueError("a machine is priced by time; write `price: {usd_per_hour: 0.08}`")
        return self
