from pathlib import Path

import pytest

from tierline_workers.convert.files import resolve_model
from tierline_workers.llama.chat import LlamaModel


@pytest.fixture(scope="session")
def model_name():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def model_path(model_name):
    return resolve_model(model_name, base_dir=Path(__file__).parent)


@pytest.fixture(scope="session")
def model(model_path):
    # One thread: with two, a busy neighbour slows llama.cpp far more than it slows one.
    return LlamaModel(model_path, context_tokens=1024, threads=1, params={})


@pytest.fixture(scope="session")
def vocabulary(model):
    return model._vocabulary


@pytest.fixture
def tool_chat():
    """A finished exchange, then a like question: so small a model calls a tool only by example."""
    function = {"name": "find_order", "arguments": '{"order_id": "B42"}'}
    return [
        {"role": "developer", "content": [{"type": "text", "text": "Help the customer."}]},
        {"role": "user", "content": "Where is my order B42?"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "c1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": '{"status": "lost"}'},
        {"role": "assistant", "content": "Your order is lost."},
        {"role": "user", "content": "Where is my order A17?"},
    ]
