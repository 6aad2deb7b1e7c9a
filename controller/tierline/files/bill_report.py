"""What a reconciliation comes to: its totals, its warnings and its verdict."""

from dataclasses import asdict
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from tierline.files.bills import Bill, ModelNames
from tierline.files.reconciliation import Line, Side, unexplained
from tierline.reports.figures import usd

HELD_BACK = {
    "open-day": ("day not over", "on a day that has not ended"),
    "unused": ("model never used", "for models that the ledger had never used"),
    "missing": ("not in the file", "for charges that the file does not have"),
    "partial": ("bill too low", "where the file seems to cover only some of the calls"),
    "shared": ("other tiers too", "where other tiers called the model that day"),
}
_SUMMED = ("bill_usd", "ledger_usd", "difference_usd", "posted_before_usd", "estimated_usd")


def bill_report(
    lines: list[Line], bill: Bill, side: Side, names: ModelNames, zone: ZoneInfo
) -> dict[str, Any]:
    total = _total(lines)
    warnings = [_unexplained(unmatched)] if (unmatched := unexplained(lines, names)) else []
    warnings += [
        f"Held back: {usd(_difference_usd(lines, status))} {why}. --include {status} posts it."
        for status, (_, why) in HELD_BACK.items()
        if any(line.status == status for line in lines)
    ]
    if amount := total["posted_before_usd"]:
        warnings.append(f"The ledger includes {usd(amount)} of differences posted before.")
    if count := total["unpriced_charges"]:
        warnings.append(f"Unpriced charges: {count}. Their cost is part of the difference.")
    if side.other_tiers:
        warnings.append(
            f"Left out tiers that call the same models there: {', '.join(side.other_tiers)}. "
            "If the bill covers them, give --provider in place of --tier."
        )
    if bill.problems:
        warnings.append(f"Bad rows: {len(bill.problems)}. Nothing is posted until they are mended.")
    return {
        "provider": side.provider,
        "tier": side.tier,
        "timezone": zone.key,
        "total": total,
        "rows": list(map(asdict, lines)),
        "warnings": warnings,
        "problems": [{"line": row.line, "message": row.problem} for row in bill.problems],
    }


def verdict_on(lines: list[Line]) -> str:
    statuses = {line.status for line in lines}
    if "posted" in statuses:
        posted_usd = _difference_usd(lines, "posted")
        return f"The table shows the ledger as it was. Posted {usd(posted_usd)}."
    if "differs" in statuses:
        return f"--post would post {usd(_difference_usd(lines, 'differs'))}."
    return "There is nothing to post."


def _difference_usd(lines: list[Line], status: str) -> Decimal:
    return sum((line.difference_usd for line in lines if line.status == status), Decimal(0))


def _total(lines: list[Line]) -> dict[str, Any]:
    total: dict[str, Any] = {
        n: sum((getattr(line, n) or 0 for line in lines), Decimal(0)) for n in _SUMMED
    }
    total["posted_usd"] = _difference_usd(lines, "posted")
    unpriced = {"unpriced_charges": sum(line.unpriced_charges for line in lines)}
    return {name: amount.normalize() for name, amount in total.items()} | unpriced


def _unexplained(lines: list[Line]) -> str:
    months = ", ".join(sorted({f"{line.day:%Y-%m}" for line in lines}))
    names = ", ".join(sorted({f"'{line.model}'" for line in lines}))
    return (
        f"Nothing is posted for {months} while these match no model in the ledger: {names:.500}.\n"
        "Give --model THEIRS=OURS if one is part of a model's cost, "
        "or --ignore THEIRS if it is not Tierline's."
    )
