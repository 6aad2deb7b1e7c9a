"""Where each server departs from OpenAI's chat protocol."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

DialectName = Literal[
    "generic",
    "openai",
    "azure",
    "openrouter",
    "vllm",
    "sglang",
    "tgi",
    "ollama",
    "llama.cpp",
    "mlc",
]


@dataclass(frozen=True)
class Dialect:
    cap_field: str = "max_tokens"
    """OpenAI refuses this name on newer models; Ollama ignores the newer one."""
    key_header: str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    schema_form: Literal["openai", "tgi", "mlc"] = "openai"
    takes_schema_with_tools: bool = True
    """False where a schema becomes a grammar for the whole reply, which rules out any call."""
    may_route_past_schema: bool = False
    takes_named_tool: bool = True
    gives_logprobs_with_tools: bool = True
    cuts_long_prompts: bool = False
    is_self_hosted: bool = True
    hangs_up_after_stream: bool = False
    """Unannounced, so that a prompt next call on that connection would be lost."""
    queue_metric: str | None = None
    kv_cache_metrics: tuple[str, ...] = ()


DIALECTS: dict[DialectName, Dialect] = {
    "generic": Dialect(is_self_hosted=False),
    "openai": Dialect(cap_field="max_completion_tokens", is_self_hosted=False),
    "azure": Dialect(cap_field="max_completion_tokens", key_header="api-key", is_self_hosted=False),
    "openrouter": Dialect(
        # Left on, it drops the middle of a prompt that is too long for a small model.
        params={"plugins": [{"id": "context-compression", "enabled": False}]},
        may_route_past_schema=True,
        is_self_hosted=False,
    ),
    "vllm": Dialect(
        takes_schema_with_tools=False,
        queue_metric="vllm:num_requests_waiting",
        kv_cache_metrics=("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
    ),
    "sglang": Dialect(
        takes_schema_with_tools=False,
        queue_metric="sglang:num_queue_reqs",
        kv_cache_metrics=("sglang:token_usage",),
    ),
    "tgi": Dialect(schema_form="tgi", takes_schema_with_tools=False, queue_metric="tgi_queue_size"),
    "ollama": Dialect(
        takes_schema_with_tools=False, takes_named_tool=False, cuts_long_prompts=True
    ),
    "llama.cpp": Dialect(
        takes_schema_with_tools=False,
        takes_named_tool=False,
        gives_logprobs_with_tools=False,
        hangs_up_after_stream=True,
        queue_metric="llamacpp:requests_deferred",
        kv_cache_metrics=("llamacpp:kv_cache_usage_ratio",),
    ),
    "mlc": Dialect(schema_form="mlc", takes_schema_with_tools=False),
}
