"""Makes a plan, with its assumptions and warnings. The command and the page both call this."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from tierline.base.errors import InvalidRequest
from tierline.config.model import Config
from tierline.db.queries import Queries
from tierline.planning.bench_file import Benched
from tierline.planning.inputs import DEFAULT_DAYS, Given
from tierline.planning.options import Offers, find_options
from tierline.planning.origins import Origins
from tierline.planning.sample import peak_concurrency
from tierline.planning.steps import DAYS_PER_MONTH, build_step
from tierline.planning.traffic import MOST_STEPS, Traffic, read_traffic
from tierline_policies.capacity.model import Kind, Shared, Step
from tierline_policies.capacity.plan import plan

_OPS_HOURS: dict[Kind, float] = {"api": 0, "cpu": 4, "gpu": 16}
_EVERY_STEP = "all steps"
_SHORT_HISTORY_DAYS = 14
_MOST_USD = 10**18


def build_plan(
    given: Given, config: Config | None, database: Queries | None, bench: Sequence[Benched] = ()
) -> dict[str, Any]:
    """With no database, for one step that `given` describes. Raises InvalidRequest."""
    origins, options = Origins(given.numbers), find_options(config, bench)
    traffic, joint_peak = None, None
    if database:
        traffic = read_traffic(database, int(given.numbers.get("days", DEFAULT_DAYS)), given.step)
        for name in ("calls-per-month", "api-usd-per-month"):
            if name in given.numbers and len(traffic.steps) > 1:
                raise InvalidRequest(f"`{name}` is of one step; say which with `step`")
        offers = Offers(origins, config, traffic.steps)
        is_whole = traffic.sample.is_whole
        steps = [build_step(origins, offers, options, step, is_whole) for step in traffic.steps]
        if len(steps) > 1 and "peak-concurrency" not in given.numbers:
            peak = peak_concurrency(call for step in traffic.steps for call in step.calls)
            measured = peak if all(step.calls for step in traffic.steps) else None
            joint_peak = origins.pick(_EVERY_STEP, "peak-concurrency", (measured, "measured", ""))
    else:
        steps = [build_step(origins, Offers(origins, config, ()), options, None)]

    rate = config.human_charge(Decimal(60))[0] if config else None
    listed = None if rate is None else float(rate)
    hour_usd = origins.number(
        _EVERY_STEP, "human-usd-per-hour", (listed, "config", ""), (75, "example", "")
    )
    once = "a month, once for all its steps and instances"
    people_usd = {}
    for kind, usual in _OPS_HOURS.items():
        hours = origins.number(_EVERY_STEP, f"{kind}-ops-hours", (usual, "assumption", once))
        people_usd[kind] = hours * hour_usd
    figures, assumptions = plan(steps, Shared(people_usd, joint_peak)), origins.rows()
    if any(max(r["monthly_usd"], r["purchase_usd"]) > _MOST_USD for r in figures["options"]):
        raise InvalidRequest("these inputs cost more than can be shown; check their units")
    return figures | {
        "traffic": traffic and _about(traffic),
        "assumptions": assumptions,
        "warnings": _warnings(traffic, steps, assumptions) if steps else [],
    }


def _about(traffic: Traffic) -> dict[str, Any]:
    sample = traffic.sample
    how = f"Percentiles and peaks are of all {len(sample.calls):,} calls since {traffic.since}."
    if not sample.is_whole:
        how = (
            f"Volumes are of all calls since {traffic.since}. Percentiles, quality and peaks are "
            f"of {len(sample.calls):,}: some spread over that time, and the rest from the busiest "
            f"stretches of the busiest {sample.days_searched} of {traffic.days_with_calls} days. "
            "A peak is therefore a lower bound."
        )
    charged_usd = sum(step.total("usd") / step.days * DAYS_PER_MONTH for step in traffic.steps)
    return {
        "since": traffic.since,
        "sampled_calls": len(sample.calls),
        "is_sampled": not sample.is_whole,
        "sample": how,
        "charged_monthly_usd": Decimal(f"{charged_usd:.6f}"),
        "unpriced_charges": round(sum(step.total("unpriced") for step in traffic.steps)),
        "machines": traffic.machines,
    }


def _warnings(
    traffic: Traffic | None, steps: Sequence[Step], assumptions: Sequence[dict[str, Any]]
) -> list[str]:
    warnings = []
    if examples := sum(row["source"] == "example" for row in assumptions):
        warnings.append(
            f"The inputs marked as examples ({examples}) are not quotes or measurements; "
            "give your own before you decide."
        )
    if traffic is None:
        return warnings
    if (days := min(step.days for step in traffic.steps)) < _SHORT_HISTORY_DAYS:
        span = f"{days:.3g} days of" if days > 1 else "A day or less of"
        warnings.append(
            f"{span} traffic is scaled to a month, {DAYS_PER_MONTH / days:.1f} times over. "
            "It may have missed a weekly rhythm or a peak."
        )
    if unpriced := round(sum(step.total("unpriced") for step in traffic.steps)):
        warnings.append(
            f"{unpriced:,} charges have no price. Their calls are counted, at the mean tokens of "
            "the others; what was charged is understated."
        )
    if traffic.left_out:
        warnings.append(
            f"Only the {MOST_STEPS} busiest steps are planned; name one of the other "
            f"{traffic.left_out:,} with `step`."
        )
    pairs = zip(steps, traffic.steps, strict=True)
    if gone := [s.name for s, own in pairs if not own.of(s.today, "served")]:
        warnings.append(
            f"No tier of the config served {', '.join(gone)}, so the API is taken to serve it."
        )
    return warnings
