"""Facts as people write them: `step=classify input_tokens=900 queue_depth.local=3`."""

import math
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tierline_policies.lint.space import SCALES, Value
from tierline_policies.routing.conditions import When
from tierline_policies.routing.facts import Facts, Path, TierFacts

_TIER_FACTS = [name for name in When.model_fields if name in TierFacts.model_fields]
_FLAGS = ("tools", "images", "checked")
_UNLESS_GIVEN: dict[str, Value] = {
    "workflow": "any",
    "step": "any",
    "tenant": "default",
    "feature": "any",
    "input_tokens": 100,
    "max_output_tokens": 100,
}


def fact_names(tiers: list[str]) -> list[str]:
    plain = [name for name in When.model_fields if name not in _TIER_FACTS]
    return plain + [f"{fact}.{tier}" for fact in _TIER_FACTS for tier in tiers]


def write_pairs(given: Mapping[str, Value]) -> str:
    def written(value: Value) -> str:
        return shlex.quote(value) if isinstance(value, str) else str(value).lower()

    return " ".join(f"{name}={written(value)}" for name, value in given.items())


def read_value(name: str, text: str) -> Value:
    """Raises ValueError, which says what the fact takes."""
    if name in _FLAGS:
        if text.lower() not in ("true", "false"):
            raise ValueError("true or false")
        return text.lower() == "true"
    if not (scale := SCALES.get(name.partition(".")[0])):
        return None if (name, text) == ("data_class", "none") else text
    if text == "none" and scale.may_be_unknown:
        return None
    with suppress(ValueError):
        number = float(text)
        fits = math.isfinite(number) and scale.low <= number <= scale.high
        if fits and (number.is_integer() or not scale.steps_per_unit):
            return int(number) if number.is_integer() else number
    raise ValueError(f"{scale}{', or none' if scale.may_be_unknown else ''}")


def facts_from(given: Mapping[str, Value], tiers: Mapping[str, TierFacts]) -> Facts:
    fields: dict[str, Any] = _UNLESS_GIVEN | {"tiers": dict(tiers)}
    for name, value in given.items():
        fact, _, tier = name.partition(".")
        if tier:
            fields["tiers"][tier] = fields["tiers"][tier].model_copy(update={fact: value})
        elif fact == "time_left_ms":
            fields["left"] = Path.model_validate({"total_ms": value})
        else:
            fields[fact] = value
    return Facts.model_validate(fields)
