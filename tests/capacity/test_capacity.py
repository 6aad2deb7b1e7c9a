import random
from dataclasses import replace
from decimal import Decimal

import pytest

from tierline_policies.capacity.costs import Bill, break_even
from tierline_policies.capacity.model import Hardware, Offer, Shared, Step
from tierline_policies.capacity.plan import plan
from tierline_policies.capacity.sizing import Placement, instances_needed

API = Offer("api", "api", usd_per_call=0.001)
CPU = Offer(
    "cpu",
    "cpu",
    Hardware("box", usd_per_hour=0.1),
    tokens_per_s=100,
    prefill_tokens_per_s=1000,
    quality=0.95,
)
SHARED = Shared({"api": 0, "cpu": 50, "gpu": 500})


def step(name="a", offer=CPU, **changes):
    return replace(
        Step(name, 100_000, 500, 50, 1100, 100, 2, 5, 0.9, (API, offer), "api"), **changes
    )


def test_hardware_that_no_step_pays_for_is_shared_and_counted_once():
    assert plan([step()], SHARED)["verdict"] == "Stay on the API: $100.00 a month."
    both = plan([step(), step("b", output_tokens=100)], SHARED)
    assert both["verdict"] == "Move to CPU: $123.00 a month, against $200.00 all on the API."
    assert [row["monthly_usd"] for row in both["steps"]] == [Decimal("49.20"), Decimal("73.80")]
    assert [row["instances"] for row in both["hardware"]] == [1]


def test_a_step_whose_peak_would_cost_instances_stays_behind():
    steps = [step(calls_per_month=10**6), step("spiky", peak_concurrency=50)]
    assert [row["option"] for row in plan(steps, SHARED)["steps"]] == ["cpu", "api"]


def test_the_joint_peak_is_filled_with_the_heaviest_requests():
    light = Placement(step(peak_concurrency=10), CPU)
    heavy = Placement(step(peak_concurrency=4, output_tokens=450), CPU)
    assert instances_needed([light, heavy], None) == pytest.approx(10 / 5 + 4)
    assert instances_needed([light, heavy], 10) == pytest.approx(6 / 5 + 4)


def test_a_low_peak_does_not_hide_the_mean_load():
    assert plan([step(calls_per_month=10**7)], SHARED)["options"][1]["instances_with_prefill"] == 4


@pytest.mark.parametrize("seed", range(20))
def test_break_even_agrees_with_trying_each_volume(seed):
    rng = random.Random(seed)
    offer = replace(CPU, rejected_share=rng.choice([0, 0.2]))
    usual = step(offer=offer, peak_concurrency=rng.uniform(2, 8))

    def wins(calls):
        peak = usual.peak_concurrency * calls / usual.calls_per_month
        scaled = replace(usual, calls_per_month=calls, peak_concurrency=peak)
        costs = Bill([Placement(scaled, offer)], SHARED)
        return costs.usd <= costs.api_usd + 1e-9

    found = break_even(Bill([Placement(usual, offer)], SHARED))
    if found is None:
        assert not any(map(wins, range(10_000, 3_000_000, 10_000)))
        return
    first, for_good = found.calls_per_month, found.for_good_calls_per_month
    assert wins(first)
    assert not any(map(wins, [*range(1, first, first // 100), first - 1, for_good - 1]))
    assert all(map(wins, range(for_good, 3 * for_good, for_good // 100)))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tokens_per_s": 20}, "one p95 request takes 6 s, over the target of 5 s"),
        ({"context_tokens": 1024}, "the p95 context of 1,100 tokens is over its 1,024"),
        ({"quality": 0.8}, "its quality of 80.0% is below the bar of 90.0%"),
    ],
)
def test_an_option_is_ruled_out_however_cheap(change, reason):
    made = plan([step(offer=replace(CPU, **change), calls_per_month=10**6)], SHARED)
    assert made["options"][1]["ruled_out"] == reason
    assert made["options"][1]["saving_usd"] > 0
    assert made["verdict"] == "Stay on the API: $1,000.00 a month."


def test_with_no_bar_a_step_is_not_moved_to_an_option_that_is_mostly_wrong():
    poor = step(offer=replace(CPU, quality=0.25), calls_per_month=10**6, quality_bar=None)
    assert plan([poor], SHARED)["verdict"].startswith("Stay on the API")


def test_unknown_quality_is_a_prospect_and_not_an_answer():
    made = plan([step(offer=replace(CPU, quality=None), calls_per_month=10**6)], SHARED)
    assert made["steps"][0]["option"] == "api"
    assert "it would be $123.00, but quality there is unknown" in made["verdict"]


def test_when_nothing_fits_it_says_so():
    offers = (replace(API, barred="pii"), replace(CPU, quality=0.1))
    made = plan([step(offers=offers)], SHARED)
    assert made["steps"][0]["option"] is None
    assert made["verdict"].startswith("No option of known quality fits a")


@pytest.mark.parametrize(
    ("hardware", "words"),
    [
        (Hardware("box", 0, 500), "in the 10th month (without people's time, in the 5th month)"),
        (Hardware("box", 1, 500), "never"),
        (Hardware("box", 0, 2000), "in the 40th month, after its life has ended (without"),
        (Hardware("box", 1), "nothing to buy"),
    ],
)
def test_payback(hardware, words):
    [_, row] = plan([step(offer=replace(CPU, hardware=hardware))], SHARED)["options"]
    assert row["payback"].startswith(words)


def test_five_times_the_tokens_can_change_the_answer():
    made = plan([step(calls_per_month=10**6)], SHARED)
    assert made["steps"][0]["option"] == "cpu"
    assert made["fivefold"]["verdict"] == "Stay on the API: $5,000.00 a month."
    assert made["fivefold"]["options"][1]["instances_with_prefill"] == 2
