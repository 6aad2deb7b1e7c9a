"""What a check can find wrong with a policy."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tierline_policies.lint.space import Value
from tierline_policies.routing.policy import Location

Kind = Literal["unknown_name", "never_matches", "uncovered", "no_route", "unused_name", "unguarded"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    location: Location
    message: str
    example: dict[str, Value] | None = None
    """Facts that show it."""
    is_note: bool = False
    """It may well be what its author means, so it fails nothing."""


def name_rules(indexes: Iterable[int]) -> str:
    *most, last = (str(index + 1) for index in sorted(indexes))
    return f"rules {', '.join(most)} and {last}" if most else f"rule {last}"
