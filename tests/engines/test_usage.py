"""What each provider's and gateway's way to write usage is charged."""

from decimal import Decimal

import pytest

from tests.engines.calls import ask, delta, engine_for, stream
from tierline.engines.registry import read_tier
from tierline.steps import pricing

PRICE = {"input_usd_per_mtok": 2, "cached_input_usd_per_mtok": 0.5, "output_usd_per_mtok": 8}
FULL_PRICE = PRICE | {
    "cache_write_usd_per_mtok": 2.5,
    "cache_write_1h_usd_per_mtok": 5,
    "audio_input_usd_per_mtok": 30,
    "audio_output_usd_per_mtok": 60,
    "server_tool_usd": {"web_search": 0.01},
    "service_tier_multipliers": {"flex": 0.5},
    "region_multipliers": {"us": 1.1},
}
PLAIN = {"prompt_tokens": 3000, "completion_tokens": 50, "total_tokens": 3050}  # $0.0064
AN_HOUR = {
    "cache_creation_input_tokens": 1000,
    "cache_creation": {"ephemeral_5m_input_tokens": 400, "ephemeral_1h_input_tokens": 600},
}
AUDIO = {
    "prompt_tokens_details": {"audio_tokens": 1000, "text_tokens": 2000},
    "completion_tokens_details": {"audio_tokens": 40},
}
SEARCHES = {"server_tool_use": {"web_search_requests": 3}}


def charged(server, last_chunk, price=FULL_PRICE):
    server.respond = lambda request: stream(delta(content="Hi"), delta("stop") | last_chunk)
    answer = ask(engine_for(server, price=price))
    tier = read_tier(server.tier(price=price))
    return pricing.charge_for(tier, pricing.InputSize(10, 40), answer, 30)


@pytest.mark.parametrize(
    ("usage", "more", "usd"),
    [
        (PLAIN | {"cache_read_input_tokens": 2000}, {}, "0.0034"),
        (PLAIN | {"cache_read_input_tokens": 2000, "total_tokens": 5050}, {}, "0.0074"),
        (PLAIN | {"cache_read_input_tokens": 8000}, {}, "0.0104"),
        (
            {"input_tokens": 3000, "output_tokens": 50, "cache_read_input_tokens": 2000},
            {},
            "0.0074",
        ),
        # DeepSeek, Moonshot, Mistral and Groq.
        (PLAIN | {"prompt_cache_hit_tokens": 2000, "prompt_cache_miss_tokens": 1000}, {}, "0.0034"),
        (PLAIN | {"cached_tokens": 2000}, {}, "0.0034"),
        (PLAIN | {"num_cached_tokens": 2000}, {}, "0.0034"),
        (None, {"x_groq": {"usage": PLAIN | {"queue_time": 0.2, "total_time": 0.3}}}, "0.0064"),
        # xAI counts reasoning apart, and Gemini shows it only in the total.
        (
            PLAIN | {"total_tokens": 3250, "completion_tokens_details": {"reasoning_tokens": 200}},
            {},
            "0.008",
        ),
        (PLAIN | {"total_tokens": 3250}, {"model": "gemini-2.5-flash"}, "0.008"),
        (PLAIN | AN_HOUR, {}, "0.0084"),
        (PLAIN | AUDIO, {}, "0.03648"),
        (PLAIN | SEARCHES, {"service_tier": "flex"}, "0.0332"),
        (PLAIN | {"inference_geo": "us"}, {"service_tier": "default"}, "0.00704"),
    ],
)
def test_usage_is_charged_as_it_is_billed(server, usage, more, usd):
    charge = charged(server, {"usage": usage} | more)
    assert (charge.basis, charge.cost_usd, charge.doubt) == ("computed", Decimal(usd), None)


def test_usage_may_come_inside_the_last_choice(server):
    choice = {"delta": {}, "finish_reason": "stop", "usage": PLAIN | {"cached_tokens": 2000}}
    charge = charged(server, {"choices": [choice]})
    assert (charge.basis, charge.cost_usd) == ("computed", Decimal("0.0034"))


@pytest.mark.parametrize(
    ("first", "last", "usd"),
    [
        (
            PLAIN | {"completion_tokens": 1, "total_tokens": 3001},
            {"completion_tokens": 50},
            "0.0064",
        ),
        (PLAIN | {"cached_tokens": 2000}, PLAIN, "0.0034"),
        (PLAIN, {"cost": 0.02}, "0.02"),
    ],
)
def test_usage_may_come_in_parts(server, first, last, usd):
    choice = {"delta": {}, "finish_reason": "stop", "usage": first}
    charge = charged(server, {"choices": [choice], "usage": last})
    assert (charge.cost_usd, charge.doubt, charge.usage.input_tokens) == (Decimal(usd), None, 3000)


def test_a_charge_keeps_the_counts_and_rates_that_have_no_column(server):
    charge = charged(server, {"usage": PLAIN | AN_HOUR | SEARCHES, "service_tier": "flex"})
    assert charge.price["extras"] == {
        "cache_write_1h": {"tokens": 600, "usd_per_mtok": "5"},
        "service_tier": {"name": "flex", "multiplier": "0.5"},
        "web_search": {"uses": 3, "usd": "0.01"},
    }


@pytest.mark.parametrize(
    "cost",
    [
        {"cost": 0.02, "cost_details": {"upstream_inference_prompt_cost": 0.015}, "odd_tokens": 4},
        {"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.019}},
        {"cost": {"request_cost": 0.005, "total_cost": 0.02}, "search_context_size": "low"},
        {"cost_in_usd_ticks": 200_000_000, "num_sources_used": 2},
        {"estimated_cost": 0.02},
    ],
)
def test_a_providers_own_cost_covers_whatever_it_counted(server, cost):
    charge = charged(server, {"usage": PLAIN | cost})
    assert (charge.basis, charge.cost_usd) == ("reported", Decimal("0.02"))


@pytest.mark.parametrize(
    ("usage", "more", "usd", "doubt"),
    [
        (PLAIN | {"total_tokens": 3250}, {}, "0.008", "do not add up"),
        (PLAIN | {"total_tokens": 2000}, {}, "0.0064", "do not add up"),
        (PLAIN | {"prompt_tokens_details": {"cached_tokens": 4000}}, {}, "0.0084", "do not add up"),
        (PLAIN | {"total_tokens": None, "cache_read_input_tokens": 2000}, {}, "0.0034", "whether"),
        (PLAIN | {"prompt_tokens_details": {"cached_tokens": -1}}, {}, "0.0064", "no count"),
        (
            PLAIN | {"total_tokens": None, "completion_tokens_details": {"reasoning_tokens": 30}},
            {"model": "grok-4"},
            "0.0064",
            "includes the reasoning",
        ),
        (PLAIN | {"citation_tokens": 90}, {}, "0.0064", "unknown field, citation_tokens"),
        (PLAIN | {"gateway_fee": 0.004}, {}, "0.0064", "unknown fee, gateway_fee"),
        (PLAIN | {"fee": "$0.10"}, {}, "0.0064", "unknown fee, fee"),
        (PLAIN | {"cost": "$0.5"}, {}, "0.0064", "no amount in cost"),
        (PLAIN | {"audio_duration_seconds": 30}, {}, "0.0064", "unknown field"),
        (PLAIN | {"document_pages": 20}, {}, "0.0064", "unknown field"),
        (PLAIN | {"google": {"traffic_type": "ON_DEMAND_PRIORITY"}}, {}, "0.0064", "priority"),
        (PLAIN | {"cost": 0}, {}, "0.0064", "cost of 0"),
        (PLAIN | {"cost": 0.001, "is_byok": True}, {}, "0.0064", "gateway's fee"),
        (PLAIN | AN_HOUR, {}, "0.0076", "no cache_write_1h_usd_per_mtok"),
        (PLAIN | AUDIO, {}, "0.0064", "no audio_input_usd_per_mtok"),
        (PLAIN | SEARCHES, {}, "0.0064", "no server_tool_usd for web_search"),
        (PLAIN, {"service_tier": "priority"}, "0.0064", "no service_tier_multipliers for priority"),
        (PLAIN | {"inference_geo": "us"}, {}, "0.0064", "no region_multipliers for us"),
    ],
)
def test_doubt_is_never_shown_as_exact(server, usage, more, usd, doubt):
    charge = charged(server, {"usage": usage} | more, PRICE)
    assert (charge.basis, charge.cost_usd) == ("estimated", Decimal(usd))
    assert doubt in charge.doubt
