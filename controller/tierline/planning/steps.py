"""A step's traffic and targets: as given, else as measured, else as assumed."""

from collections.abc import Sequence
from dataclasses import replace

from tierline.base.errors import InvalidRequest
from tierline.planning import measures
from tierline.planning.options import Offers, Option, Tokens
from tierline.planning.origins import Candidate, Origins
from tierline.planning.sample import peak_concurrency
from tierline.planning.traffic import StoredStep
from tierline_policies.capacity.model import HOURS_PER_MONTH, SECONDS_PER_MONTH, Offer, Step
from tierline_policies.capacity.sizing import ceil

DAYS_PER_MONTH = HOURS_PER_MONTH / 24
_PEAK_TO_MEAN = 4
_DEFAULTS: dict[str, Candidate] = {
    "calls-per-month": (100_000, "example", ""),
    "input-tokens": (500, "example", ""),
    "output-tokens": (50, "example", ""),
    "latency-target": (10, "assumption", "seconds"),
}


def build_step(
    origins: Origins,
    offers: Offers,
    options: Sequence[Option],
    stored: StoredStep | None,
    is_whole: bool = True,
) -> Step:
    name = stored.name if stored else "this step"
    learned = {option.name for option in options if option.is_learned}
    measured = _measured(stored, learned, is_whole) if stored else {}

    def number(key: str, *others: Candidate | None) -> float:
        return origins.number(name, key, measured.get(key), *others, _DEFAULTS.get(key))

    # A given p95 says more about a mean than an example does.
    p95 = origins.given.get("p95-output-tokens")
    output_tokens = number("output-tokens", (p95 and p95 / 2, "assumption", "half the p95"))
    p95 = origins.given.get("p95-context-tokens")
    half = p95 and max(p95 / 2 - output_tokens, 0)
    input_tokens = number("input-tokens", (half, "assumption", "the mean context is half the p95"))
    tokens = Tokens(input_tokens, output_tokens)
    on_api = stored.by_tier.get(options[0].name) if stored else None
    if on_api and on_api["cached_tokens"] > 0 and on_api["input_tokens"] > 0:
        tokens = replace(tokens, cached_share=on_api["cached_tokens"] / on_api["input_tokens"])
        origins.pick(name, "cached-share", (tokens.cached_share, "measured", "on the API"))

    own = [offers.offer(option, name, tokens, stored) for option in options]
    calls, own[0] = _volume(origins, name, own[0], measured.get("calls-per-month"))
    target_s = number("latency-target")
    p95_output = number("p95-output-tokens", (2 * tokens.output, "assumption", "twice the mean"))
    context: Candidate = (2 * tokens.input + p95_output, "assumption", "twice the mean prompt")
    arrivals = ceil(calls / SECONDS_PER_MONTH * target_s * _PEAK_TO_MEAN)
    how = f"what arrives within the latency target, at {_PEAK_TO_MEAN} times the mean rate"
    served = {each.name: stored.of(each.name, "served") if stored else 0 for each in options}
    return Step(
        name,
        calls,
        tokens.input,
        tokens.output,
        p95_context_tokens=number("p95-context-tokens", context),
        p95_output_tokens=p95_output,
        peak_concurrency=number("peak-concurrency", (arrivals, "assumption", how)),
        latency_target_s=target_s,
        quality_bar=origins.pick(name, "quality-bar", measured.get("quality-bar")),
        offers=tuple(own),
        today=max(served, key=served.__getitem__),
    )


def _volume(
    origins: Origins, name: str, api: Offer, measured: Candidate | None
) -> tuple[float, Offer]:
    """A bill sets the price of a call if the calls are known, and else the number of calls."""
    if "api-usd-per-month" not in origins.given:
        return origins.number(name, "calls-per-month", measured, _DEFAULTS["calls-per-month"]), api
    bill_usd = origins.number(name, "api-usd-per-month")
    if measured or "calls-per-month" in origins.given:
        calls = origins.number(name, "calls-per-month", measured)
        if bill_usd and not calls:
            raise InvalidRequest("no calls cannot make a bill; leave out `calls-per-month`")
        usd_per_call = bill_usd / calls if calls else api.usd_per_call
        origins.pick(name, "api-usd-per-call", (usd_per_call, "derived", "the bill / the calls"))
        return calls, replace(api, usd_per_call=usd_per_call)
    if not api.usd_per_call:
        raise InvalidRequest("at these prices and tokens a call is free; give `calls-per-month`")
    derived: Candidate = (bill_usd / api.usd_per_call, "derived", "the bill / a call's price")
    return origins.number(name, "calls-per-month", derived), api


def _measured(step: StoredStep, learned: set[str], is_whole: bool) -> dict[str, Candidate | None]:
    served = step.total("served")
    budgeted = [call for call in step.calls if call["total_budget_ms"]]
    newest = max(budgeted, key=lambda call: call["started_s"], default=None)
    return {
        "calls-per-month": (
            served / step.days * DAYS_PER_MONTH,
            "measured",
            f"{served:,.0f} in {step.days:.3g} day{'s' * (step.days > 1)}, scaled to a month",
        ),
        "input-tokens": (measures.mean_tokens(step, "input_tokens", learned), "measured", ""),
        "output-tokens": (measures.mean_tokens(step, "output_tokens", learned), "measured", ""),
        "p95-context-tokens": measures.p95_tokens(step, learned, "input_tokens", "output_tokens"),
        "p95-output-tokens": measures.p95_tokens(step, learned, "output_tokens"),
        "peak-concurrency": (
            peak_concurrency(step.calls) or None,
            "measured",
            "of all calls" if is_whole else "a lower bound, from the busiest stretches",
        ),
        "latency-target": (
            newest["total_budget_ms"] / 1000 if newest else None,
            "config",
            "seconds: the budget of its whole task, so a step may need less",
        ),
        "quality-bar": (
            (step.rule.get("floor") or {}).get("min_accuracy"),
            "config",
            "its rule's min_accuracy",
        ),
    }
