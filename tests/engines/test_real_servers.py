"""The openai engine against real llama-server and real Ollama, with SmolLM2-135M."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import pytest

from tests.engines import real_servers
from tests.engines.calls import CITY, TOOLS, ask
from tests.support.cluster import eventually
from tierline.config.tier import Credentials
from tierline.engines.openai.tier import OpenAITier
from tierline.steps import pricing
from tierline.wire.model import EngineError
from tierline.workflows.output import output_type
from tierline_workers.convert.files import resolve_model

# The first run installs both servers.
pytestmark = pytest.mark.timeout(900)
QUESTION = "What is the capital of France?"


def start(run, dialect, tmp_path_factory):
    path = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct", base_dir=Path(__file__).parent)
    with run(path, tmp_path_factory.mktemp("server")) as base_url:
        yield OpenAITier(
            engine="openai",
            dialect=dialect,
            base_url=base_url,
            model=real_servers.MODEL,
            context_tokens=real_servers.CONTEXT_TOKENS,
            price={"input_usd_per_mtok": 1, "output_usd_per_mtok": 10},
            params={"temperature": 0},
        )


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    yield from start(real_servers.llama_server, "llama.cpp", tmp_path_factory)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    yield from start(real_servers.ollama, "ollama", tmp_path_factory)


@pytest.fixture(params=["llama_server", "ollama"])
def tier(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def engine(tier):
    return tier.connect(Credentials())


def test_text_comes_with_its_confidence(engine):
    answer = ask(engine, QUESTION, max_output_tokens=12, wants_confidence=True)
    assert "Paris" in answer.text
    assert 0.01 < answer.confidence < 1


def test_the_cap_holds_and_the_servers_own_counts_are_charged(tier, engine):
    answer = ask(engine, "Tell me a long story.", max_output_tokens=5)
    assert (answer.finish_reason, answer.usage.output_tokens) == ("length", 5)
    assert 6 < answer.usage.input_tokens < 80
    charge = pricing.charge_for(tier, pricing.InputSize(1, 1), answer, 5)
    assert (charge.basis, charge.cost_usd * 10**6) == ("computed", answer.usage.input_tokens + 50)
    assert answer.timing.network_estimated == (tier.dialect == "ollama")


def test_a_schema_is_enforced_and_its_forced_tokens_do_not_lower_confidence(engine):
    answer = ask(engine, QUESTION, output_schema=CITY, max_output_tokens=60, wants_confidence=True)
    assert output_type(Literal["Paris", "Rome"]).parse(answer.text) == "Paris"
    assert answer.confidence > 0.005


def test_a_prompt_that_is_too_long_is_never_answered(engine):
    with pytest.raises(EngineError) as caught:
        ask(engine, "word " * 600, max_output_tokens=2)
    assert (caught.value.code, caught.value.retryable) == ("context_overflow", False)


def test_a_tool_call_is_read(engine):
    """So small a model calls a tool only by example."""
    messages = []
    for city in ("Paris", "Rome"):
        function = {"name": "sky", "arguments": json.dumps({"value": city})}
        call = {"id": f"call_{city}", "type": "function", "function": function}
        messages += [
            {"role": "user", "content": f"Weather in {city}?"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"},
            {"role": "assistant", "content": "Sunny"},
        ]
    answer = ask(
        engine,
        messages=[*messages, messages[0]],
        tools=TOOLS[1:],
        must_call_tool=True,
        max_output_tokens=60,
        wants_confidence=True,
    )
    [call] = answer.tool_calls
    assert (answer.finish_reason, call.name) == ("tool_calls", "sky")
    assert json.loads(call.arguments) == {"value": "Paris"}


def test_llama_server_reports_cached_tokens(llama_server):
    engine = llama_server.connect(Credentials())
    usage = [ask(engine, QUESTION, max_output_tokens=1) for _ in range(2)][1].usage
    assert usage.cached_input_tokens == usage.input_tokens - 1


@pytest.mark.parametrize("dialect", ["llama.cpp", "generic"])
def test_calls_in_quick_succession_all_reach_llama_server(llama_server, dialect):
    engine = llama_server.model_copy(update={"dialect": dialect}).connect(Credentials())
    assert all(ask(engine, QUESTION, max_output_tokens=1).text for _ in range(15))


def test_llama_servers_queue_is_seen(llama_server):
    engine = llama_server.connect(Credentials())
    eventually(lambda: engine.load().server_queue_depth == 0)
    is_seen = False

    def keep_busy():
        while not is_seen:
            ask(engine, "Tell me a long story.", max_output_tokens=8)

    with ThreadPoolExecutor() as pool:
        for _ in range(3):
            pool.submit(keep_busy)
        try:
            eventually(lambda: engine.load().server_queue_depth)
        finally:
            is_seen = True


def test_a_model_that_ollama_lacks_is_not_found(ollama):
    with pytest.raises(EngineError) as caught:
        ask(ollama.model_copy(update={"model": "absent"}).connect(Credentials()))
    assert caught.value.code == "not_found"
