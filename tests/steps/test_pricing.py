import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from importlib.metadata import version

import genai_prices
import pytest
from genai_prices.data import providers
from pydantic import ValidationError

from tierline.engines.openai.tier import OpenAITier
from tierline.steps import pricing
from tierline.wire.model import ModelAnswer, ModelRequest, Timing, Usage

RATES = {"input_usd_per_mtok": 2, "output_usd_per_mtok": 8}
SIZE = pricing.InputSize(likely_tokens=100, most_text_tokens=400)


def tier(**price):
    return OpenAITier(engine="openai", model="m", base_url="http://127.0.0.1/v1", price=price)


def charge(tier, **answer):
    return pricing.charge_for(tier, SIZE, ModelAnswer(**answer), max_output_tokens=50)


def test_cached_written_and_reasoning_tokens_each_count_once():
    usage = Usage(
        input_tokens=1000,
        cached_input_tokens=600,
        cache_write_tokens=300,
        output_tokens=50,
        reasoning_tokens=40,
    )
    full = tier(**RATES, cached_input_usd_per_mtok=0.1, cache_write_usd_per_mtok=2.5)
    assert charge(full, usage=usage).cost_usd == Decimal("0.00141")
    assert charge(tier(**RATES), usage=usage).cost_usd == Decimal("0.0024")


def test_a_providers_own_figure_wins():
    usage = Usage(input_tokens=1, output_tokens=1, reported_usd="0.000669")
    reported = charge(tier(**RATES), usage=usage)
    assert (reported.basis, reported.cost_usd) == ("reported", Decimal("0.000669"))


def test_missing_usage_is_estimated_from_the_text():
    estimated = charge(tier(**RATES), text="x" * 40)
    assert (estimated.basis, estimated.cost_usd) == ("estimated", Decimal("0.00028"))


def test_a_server_priced_by_the_hour_is_charged_for_its_time_and_holds_nothing():
    gpu = tier(usd_per_hour=3.6)
    usage = Usage(input_tokens=1, output_tokens=1)
    hourly = charge(gpu, usage=usage, timing=Timing(inference_ms=1500, network_ms=900))
    assert (hourly.kind, hourly.cost_usd) == ("hardware", Decimal("0.0015"))
    assert pricing.hold_usd(gpu, SIZE, 50) == 0


def test_a_hold_covers_a_token_for_every_byte_at_the_dearest_rate():
    text = "\U0001f600" * 100
    size = pricing.InputSize.of(
        ModelRequest(messages=[{"role": "user", "content": text}], max_output_tokens=50)
    )
    dear = tier(**RATES, cache_write_usd_per_mtok=2.5)
    worst = Usage(input_tokens=400, cache_write_tokens=400, output_tokens=50)
    assert pricing.hold_usd(dear, size, 50) >= charge(dear, usage=worst).cost_usd


def test_zero_usage_costs_nothing_unless_there_is_an_answer():
    zeros = Usage(input_tokens=0, output_tokens=0)
    silent, answered = (charge(tier(**RATES), text=text, usage=zeros) for text in ("", "x" * 40))
    assert (silent.basis, silent.cost_usd) == ("computed", 0)
    assert (answered.basis, answered.cost_usd) == ("estimated", Decimal("0.00028"))


def test_a_hold_covers_every_rate_and_fee_that_a_tier_writes():
    dear = tier(
        **RATES,
        cache_write_1h_usd_per_mtok=4,
        audio_output_usd_per_mtok=60,
        service_tier_multipliers={"flex": 0.5, "priority": 2},
        region_multipliers={"us": 1.1},
        server_tool_usd={"web_search": 0.01},
    )
    worst = Usage(
        input_tokens=400,
        cache_write_tokens=400,
        output_tokens=50,
        parts={"cache_write_1h": 400, "audio_output": 50},
        server_tools={"web_search": 1},
        service_tier="priority",
        billed_region="us",
    )
    assert charge(dear, usage=worst).cost_usd == Decimal("0.02012")
    assert pricing.hold_usd(dear, SIZE, 50) >= Decimal("0.02012")


def test_a_cut_stream_is_estimated_with_its_reasoning():
    assert charge(tier(**RATES), reasoning_bytes=40).cost_usd == Decimal("0.00028")
    running_count = Usage(input_tokens=1, output_tokens=1)
    assert charge(tier(**RATES), usage=running_count, is_cut=True).basis == "estimated"


def listed(model, base_url="https://api.openai.com/v1", **keys):
    return OpenAITier(engine="openai", model=model, base_url=base_url, **keys)


def listed_charge(tier, at, input_tokens=100_000, **answer):
    answer = ModelAnswer(usage=Usage(input_tokens=input_tokens, output_tokens=1000), **answer)
    return pricing.charge_for(tier, SIZE, answer, 1000, at=datetime.fromisoformat(at))


@pytest.mark.parametrize(
    ("at", "input_tokens", "service_tier", "usd"),
    [
        ("2026-11-30T23:59Z", 100_000, None, "0.42"),
        ("2026-12-01T00:00Z", 100_000, "default", "0.53"),
        ("2026-12-01T00:00Z", 100_000, "flex", "0.265"),
        ("2026-12-01T00:00Z", 100_000, "priority", "1.06"),
        ("2026-12-01T00:00Z", 272_000, None, "1.39"),
        ("2026-12-01T00:00Z", 272_001, None, "2.76501"),
    ],
)
def test_a_list_price_follows_the_date_size_and_service_tier(at, input_tokens, service_tier, usd):
    charged = listed_charge(listed("gpt-5.6-sol"), at, input_tokens, service_tier=service_tier)
    assert charged.cost_usd == Decimal(usd)


def test_a_list_price_is_stored_with_its_source():
    assert listed_charge(listed("gpt-4-0613"), "2026-12-01T00:00Z").price == {
        "input_usd_per_mtok": "30",
        "output_usd_per_mtok": "60",
        "source": f"genai-prices {version('genai-prices')}",
        "provider": "openai",
        "model": "gpt-4",
    }


def test_a_hold_covers_the_dearest_service_tier_unless_the_tier_names_one():
    at = datetime.fromisoformat("2026-12-02T00:00Z")
    # 400 tokens written to the cache and 50 out: at 12.5 and 60, then at 6.25 and 30.
    assert pricing.hold_usd(listed("gpt-5.6-sol"), SIZE, 50, at=at) == Decimal("0.008")
    flex = listed("gpt-5.6-sol", params={"service_tier": "flex"})
    assert pricing.hold_usd(flex, SIZE, 50, at=at) == Decimal("0.004")


def test_a_request_for_a_long_cache_is_held_and_charged_at_its_rate():
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    request = ModelRequest(messages=[{"role": "user", "content": [part]}], max_output_tokens=50)
    size = pricing.InputSize.of(request)
    claude = listed("claude-opus-5", "https://api.anthropic.com/v1")
    usage = Usage(input_tokens=100, cache_write_tokens=100, output_tokens=50)
    charged = pricing.charge_for(claude, size, ModelAnswer(usage=usage), 50)
    assert (charged.basis, charged.cost_usd) == ("estimated", Decimal("0.00225"))
    assert pricing.hold_usd(claude, size, 50) >= Decimal(size.most_text_tokens * 10 + 1250) / 10**6
    quoted = ModelRequest(
        messages=[{"role": "user", "content": '"ttl": "1h"'}], max_output_tokens=1
    )
    assert not pricing.InputSize.of(quoted).parts


@pytest.mark.parametrize(
    ("base_url", "keys", "usd", "basis"),
    [
        ("https://api.openai.com/v1", {"region": "us"}, "0.208", "computed"),
        ("https://eu.api.openai.com/v1", {}, "0.2288", "estimated"),
        ("https://desk.openai.azure.com/openai/v1", {}, "0.208", "computed"),
        ("https://api.openai.com/v1", {"params": {"web_search_options": {}}}, "0.218", "computed"),
    ],
)
def test_a_list_price_follows_the_region_and_a_search(base_url, keys, usd, basis):
    charged = listed_charge(listed("gpt-4.1", base_url, **keys), "2026-12-01T00:00Z")
    assert (charged.cost_usd, charged.basis) == (Decimal(usd), basis)


def test_a_hold_covers_a_call_that_ends_after_the_cheap_hours():
    deepseek = listed("deepseek-chat", "https://api.deepseek.com/v1")
    assert listed_charge(deepseek, "2026-12-02T00:29Z").cost_usd == Decimal("0.01405")
    at = datetime.fromisoformat("2026-12-02T00:29Z")
    assert pricing.hold_usd(deepseek, SIZE, 50, at=at) == Decimal("0.000163")


@pytest.mark.parametrize(
    ("model", "keys", "why"),
    [
        ("gpt-4", {"base_url": "http://127.0.0.1/v1"}, "no price; add"),
        ("gpt-4", {"base_url": "https://llm.example/v1"}, "knows no provider at"),
        ("gpt-4", {"base_url": "https://me.modal.run/v1", "dialect": "vllm"}, "no price; add"),
        ("gpt-4", {"price_provider": "nobody"}, "knows no provider 'nobody'"),
        ("my-own", {}, "knows no model 'my-own' at openai"),
        ("whisper-1", {}, "by input and output alone"),
        ("gpt-4", {"price": RATES, "price_provider": "openai"}, "remove `price_provider`"),
    ],
)
def test_a_price_is_never_guessed(model, keys, why):
    with pytest.raises(ValidationError, match=why):
        listed(model, **keys)


def test_a_tier_with_its_own_price_does_not_load_the_price_list():
    script = (
        "import sys; from tierline.steps import pricing as p;"
        "from tierline.engines.registry import ENGINES; Tier = ENGINES['openai'];"
        f"tier = Tier(engine='openai', model='m', base_url='https://a.example', price={RATES});"
        "p.hold_usd(tier, p.InputSize(1, 1), 1); assert 'genai_prices' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_listed_model_costs_what_the_list_says_and_no_more_than_its_hold():
    at = datetime.fromisoformat("2026-12-02T12:00Z")
    tiers = []
    for provider in providers:
        for model in provider.models:
            with suppress(ValidationError):
                tiers.append(listed(model.id, price_provider=provider.id))
    assert len(tiers) > 1000
    for each in tiers:
        held_usd = pricing.hold_usd(each, pricing.InputSize(1, 300_000), 50, at=at)
        for tokens, cached in ((300_000, 300_000), (100_000, 1000)):
            counts = {"input_tokens": tokens, "output_tokens": 50}
            answer = ModelAnswer(usage=Usage(**counts, cached_input_tokens=cached))
            theirs = genai_prices.calc_price(
                genai_prices.Usage(**counts, cache_read_tokens=cached),
                each.model,
                provider_id=each.price_provider,
                genai_request_timestamp=at,
            )
            cost_usd = pricing.charge_for(each, SIZE, answer, 50, at=at).cost_usd
            assert cost_usd == theirs.total_price <= held_usd, each.model
