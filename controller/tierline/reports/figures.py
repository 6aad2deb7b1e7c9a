"""Amounts, shares, times and counts as people read and write them."""

import math
from collections.abc import Sequence
from datetime import datetime, tzinfo
from decimal import ROUND_HALF_UP, Decimal, localcontext


def usd(amount: Decimal | str | None) -> str:
    return money(amount, "$")


def money(amount: Decimal | str | None, symbol: str = "") -> str:
    """At least cents, and up to three significant digits. A half goes up, as in a spreadsheet."""
    if amount is None:
        return "-"
    amount = Decimal(amount)
    places = max(2, 2 - amount.adjusted()) if amount else 2
    with localcontext(rounding=ROUND_HALF_UP):
        places = min(places, max(2, -int(round(amount, places).normalize().as_tuple().exponent)))
        return f"{'-' if amount < 0 else ''}{symbol}{abs(amount):,.{places}f}"


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "-"
    if 0 < milliseconds < 10:
        return f"{milliseconds:.1f} ms"
    if milliseconds < 1000:
        return f"{milliseconds:.0f} ms"
    for unit, size_ms in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000)):
        if milliseconds >= 2 * size_ms:
            return f"{milliseconds / size_ms:.1f} {unit}"
    return f"{milliseconds / 1000:.{2 if milliseconds < 10_000 else 1}f} s"


def moment(at: datetime | str, zone: tzinfo | None = None) -> str:
    """With no zone, in this machine's."""
    at = datetime.fromisoformat(at) if isinstance(at, str) else at
    return f"{at.astimezone(zone):%Y-%m-%d %H:%M:%S}"


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def read_share(written: str) -> float:
    """10% or 0.1; NaN for anything else."""
    try:
        return float(f"{written[:-1]}e-2" if written.endswith("%") else written)
    except ValueError:
        return math.nan


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def at_most(most: int, lines: Sequence[str], rest: str) -> list[str]:
    """`rest` stands for the others, with `{}` for their number."""
    return [*lines[:most], rest.format(len(lines) - most)] if len(lines) > most else [*lines]
