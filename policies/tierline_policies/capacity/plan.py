"""A plan's figures and verdicts, as the command's JSON and the page both give them."""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from tierline_policies.capacity.choice import choose
from tierline_policies.capacity.costs import Bill, Pool, break_even
from tierline_policies.capacity.model import Offer, Shared, Step
from tierline_policies.capacity.sizing import Placement

Row = dict[str, Any]

GROWTH = 5


def plan(steps: Sequence[Step], shared: Shared) -> Row:
    grown = [step.with_tokens_times(GROWTH) for step in steps]
    return _scenario(steps, shared) | {"fivefold": _scenario(grown, shared)}


def _scenario(steps: Sequence[Step], shared: Shared) -> Row:
    chosen = choose(steps, shared)
    hoped = choose(steps, shared, trust_unknown=True)
    return {
        "verdict": " ".join(filter(None, [_verdict(chosen), _prospect(chosen, hoped)])),
        "total": _money(chosen) | _payback(chosen),
        "steps": [_step_row(placement, chosen) for placement in chosen.placements],
        "hardware": [_pool_row(pool, shared) for pool in chosen.pools],
        "options": [
            _option_row(Placement(own.step, offer), shared, is_chosen=offer is own.offer)
            for own in chosen.placements
            for offer in own.step.offers
        ],
    }


def _step_row(placement: Placement, chosen: Bill) -> Row:
    step, fits = placement.step, not placement.ruled_out
    return {
        "step": step.name,
        "answer": _answer(placement),
        "option": placement.offer.name if fits else None,
        "kind": placement.offer.kind if fits else None,
        "today": step.today,
        "monthly_usd": _usd(chosen.share_usd(placement)),
        "calls_per_month": round(step.calls_per_month),
        "p95_context_tokens": round(step.p95_context_tokens),
        "p95_output_tokens": round(step.p95_output_tokens),
        "peak_concurrency": step.peak_concurrency,
        "latency_target_ms": step.latency_target_s * 1000,
        "quality_bar": step.quality_bar,
    }


def _option_row(placement: Placement, shared: Shared, *, is_chosen: bool) -> Row:
    """As if the step were the only one, and so bore all of the hardware and the people."""
    offer, alone = placement.offer, Bill([placement], shared)
    pool = alone.pools[0] if alone.pools else None
    seconds = placement.one_request_s
    status = "chosen" if is_chosen else "possible" if placement.is_trusted else "quality unknown"
    return {
        "step": placement.step.name,
        "option": offer.name,
        "kind": offer.kind,
        "status": "ruled out" if placement.ruled_out else status,
        "ruled_out": "; ".join(placement.ruled_out) or None,
        "quality": offer.quality,
        "one_request_ms": None if seconds is None else round(seconds * 1000, 3),
        "instances": placement.decode_instances if pool and offer.tokens_per_s else None,
        "instances_with_prefill": pool and pool.instances,
        "utilisation": pool and round(pool.utilisation, 6),
        **_money(alone),
        **_break_even(alone),
        **_payback(alone),
    }


def _pool_row(pool: Pool, shared: Shared) -> Row:
    return {
        "hardware": pool.hardware.name,
        "steps": ", ".join(placement.step.name for placement in pool.placements),
        "calls_per_month": round(sum(p.step.calls_per_month for p in pool.placements)),
        "instances": pool.instances,
        "utilisation": round(pool.utilisation, 6),
        "hardware_usd": _usd(pool.usd),
        **_break_even(Bill(pool.placements, shared)),
    }


def _money(costs: Bill) -> Row:
    return {
        "hardware_usd": _usd(costs.hardware_usd),
        "people_usd": _usd(costs.people_usd),
        "token_usd": _usd(costs.token_usd),
        "monthly_usd": _usd(costs.usd),
        "api_monthly_usd": _usd(costs.api_usd),
        "saving_usd": _usd(costs.api_usd - costs.usd),
    }


def _break_even(alone: Bill) -> Row:
    found = break_even(alone) if alone.pools else None
    words = "never" if alone.pools else None
    if found:
        words = f"{found.calls_per_month:,} calls"
        if found.for_good_calls_per_month > found.calls_per_month:
            words += f"; for good from {found.for_good_calls_per_month:,}"
    return {
        "break_even": words,
        "break_even_calls_per_month": found and found.calls_per_month,
        "break_even_instances": found and found.instances,
        "break_even_for_good_calls_per_month": found and found.for_good_calls_per_month,
    }


def _payback(costs: Bill) -> Row:
    month, bare_month = costs.payback_month(), costs.payback_month(with_people=False)

    def when(month: int | None) -> str:
        if month is None:
            return "never"
        is_too_late = month > costs.lifetime_months
        return f"in the {_ordinal(month)} month" + ", after its life has ended" * is_too_late

    words = "nothing to buy" if costs.pools else None
    if costs.purchase_usd:
        words = when(month)
        if bare_month != month:
            words += f" (without people's time, {when(bare_month)})"
    return {
        "purchase_usd": _usd(costs.purchase_usd),
        "payback": words,
        "payback_month": month,
        "payback_month_without_people": bare_month,
    }


def _answer(placement: Placement) -> str:
    if placement.ruled_out:
        return "No option fits"
    verb = "Stay on" if placement.offer.name == placement.step.today else "Move to"
    return f"{verb} {_label(placement.offer)}"


def _label(offer: Offer) -> str:
    kind = "the API" if offer.kind == "api" else offer.kind.upper()
    return kind if offer.name == offer.kind else f"{kind} ({offer.name})"


def _verdict(chosen: Bill) -> str:
    placements = chosen.placements
    if not (chosen.calls or chosen.pools):
        return "Stay on the API: with no traffic, there is nothing for hardware to save."
    if unfit := [placement.step.name for placement in placements if placement.ruled_out]:
        return (
            f"No option of known quality fits {_listed(unfit)}: see why each is ruled out. "
            f"With {'that' if len(unfit) == 1 else 'those'} left as now, "
            f"a month costs {_dollars(chosen.usd)}."
        )
    answers = list(dict.fromkeys(map(_answer, placements)))
    if len(answers) == 1:
        advice = answers[0]
    elif all(p.offer.kind == p.step.api.kind == _today(p.step).kind for p in placements):
        advice = "Stay on the API, with the tiers below"
    else:
        counts = Counter(_label(placement.offer) for placement in placements)
        parts = [f"{n} step{'s' * (n > 1)} on {label}" for label, n in counts.items()]
        advice = f"Run {_listed(parts)}"
    verdict = f"{advice}: {_dollars(chosen.usd)} a month"
    if any(placement.offer is not placement.step.api for placement in placements):
        verdict += f", against {_dollars(chosen.api_usd)} all on {_label(placements[0].step.api)}"
    return f"{verdict}."


def _prospect(chosen: Bill, hoped: Bill) -> str:
    """What measuring quality could be worth."""
    unknown = [p for p in hoped.placements if not p.is_trusted]
    unfit_now, unfit_then = (sum(bool(p.ruled_out) for p in b.placements) for b in (chosen, hoped))
    if not unknown or (hoped.usd > chosen.usd - 0.005 and unfit_then == unfit_now):
        return ""
    options = _listed(list(dict.fromkeys(_label(placement.offer) for placement in unknown)))
    steps = _listed([placement.step.name for placement in unknown])
    return (
        f"With {options} for {steps} it would be {_dollars(hoped.usd)}, "
        "but quality there is unknown: measure it first."
    )


def _today(step: Step) -> Offer:
    return next((offer for offer in step.offers if offer.name == step.today), step.api)


def _listed(names: Sequence[str]) -> str:
    names = [*names[:3], f"{len(names) - 3} more"] if len(names) > 4 else names
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _ordinal(number: int) -> str:
    endings = {} if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}
    return f"{number:,}{endings.get(number % 10, 'th')}"


def _usd(amount: float) -> Decimal:
    """Cents, and more places for what would otherwise look free."""
    places = 6 if 0 < round(abs(amount), 6) < 1 else 2
    return Decimal(f"{amount:z.{places}f}")


def _dollars(amount: float) -> str:
    return f"${amount:.2g}" if 0.0001 <= amount < 0.01 else f"${amount:,.2f}"
