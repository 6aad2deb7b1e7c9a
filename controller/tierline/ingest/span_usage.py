"""Where each tracing library puts a call's usage on a span, and what it leaves out."""

import ast
import json
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

from tierline.ingest.delivery import Span
from tierline.wire.model import Usage
from tierline.wire.usage import as_count, as_number, flattened, fullest, read_body, read_usage
from tierline.wire.usage_names import figure_named

# What follows one of these is a figure's name, after the given start.
_PREFIXES = {
    "gen_ai.usage.": "",
    "llm.token_count.": "",
    "llm.usage.": "",
    "ai.usage.": "",
    "llm.cost.": "cost.",
}
# Objects, most often as text.
_LANGFUSE_USAGE = "langfuse.observation.usage_details"
_LANGFUSE_COST = "langfuse.observation.cost_details"
_VERCEL_METADATA = "ai.response.providerMetadata"
_WHOLE = ("gen_ai.usage.raw", "langsmith.metadata.usage_metadata")
_PYTHON_DICTS = ("gen_ai.usage.input_token_details", "gen_ai.usage.output_token_details")
_OBJECTS = (*_WHOLE, *_PYTHON_DICTS, _LANGFUSE_USAGE, _LANGFUSE_COST, _VERCEL_METADATA)
USAGE_PREFIXES = (*_PREFIXES, *_OBJECTS)
_LONGEST_OBJECT = 20_000
# Langfuse takes out no count of priority tokens, and gives writes both whole and by lifetime.
_STAYS_INSIDE = re.compile("priority|^cache_creation_ephemeral")

# Each of these matches a span's scope, a space and its provider.
# They pass on Anthropic's or Bedrock's input count, which leaves the cache out.
_COUNTS_CACHE_APART = re.compile(
    r"opentelemetry\.instrumentation\.(bedrock|botocore|aiobotocore)"
    r"|@traceloop/instrumentation-(anthropic|bedrock)"
    r"|openlit\.instrumentation\.(anthropic|bedrock)"
    r"|ai .*(anthropic|bedrock)"
)
# They drop the cache's counts, on some calls or on all.
_MAY_DROP_CACHE = re.compile(
    r"@opentelemetry/instrumentation-(openai|aws-sdk)|@traceloop/instrumentation-(openai|bedrock)"
    r"|opentelemetry\.(instrumentation\.openai_v2|util\.genai\.handler openai)"
)
# Some of their versions drop Gemini's thinking, and give no total that would show it.
_MAY_DROP_THINKING = re.compile(r"opentelemetry\.instrumentation\.(google_gen|vertexai)")
_THINKS = re.compile(r"gemini-(?![01]\.|2\.0)")
# The Vercel AI SDK gives this name to a count that comes with none for the cache.
_WITHOUT_CACHE = "ai.usage.promptTokens"
_IN_VERCEL_METADATA = (
    *("cachedPromptTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "cost"),
)


def read_span_usage(
    span: Span, names: list[str], provider: str, model: str, *, is_input_only: bool
) -> tuple[Usage | None, bool]:
    """Also whether the call may have used a cache without the span's showing it."""
    said: list[tuple[str, Any]] = []
    records = []
    for name in names:
        value = span.attributes[name]
        if name not in _OBJECTS:
            if prefix := next((each for each in _PREFIXES if name.startswith(each)), None):
                said.append((_PREFIXES[prefix] + name.removeprefix(prefix), value))
            continue
        for body in _bodies(name, value):
            if usage := read_body(body, model, is_input_only=is_input_only):
                records.append(usage)
            else:
                said += flattened(body)
    emitter = f"{span.scope} {provider}"
    is_cache_apart = bool(_COUNTS_CACHE_APART.match(emitter))
    usage = read_usage(said, model, is_cache_apart=is_cache_apart, is_input_only=is_input_only)
    may_drop = _MAY_DROP_CACHE.match(emitter) or _WITHOUT_CACHE in span.attributes
    figures = {figure_named(name[:200]) for name, _ in said}
    is_blind = bool(may_drop and not (is_input_only or records or "cached_input" in figures))
    may_hide = _MAY_DROP_THINKING.match(emitter) and _THINKS.search(model) and not is_input_only
    if usage and may_hide and not figures & {"total", "reasoning", "cost"}:
        doubt = "its tracing library does not report thinking tokens"
        usage = usage.model_copy(update={"doubts": (*usage.doubts, doubt)})
    records += [usage] if usage else []
    return reduce(fullest, records) if records else None, is_blind


def _bodies(name: str, value: Any) -> Iterator[dict[str, Any]]:
    """The usage in an attribute that holds an object, whole or in part."""
    if isinstance(value, str) and len(value) <= _LONGEST_OBJECT:
        try:
            value = ast.literal_eval(value) if name in _PYTHON_DICTS else json.loads(value)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = None
    if not isinstance(value, dict):
        # As a field that nobody knows, it puts the rest in doubt.
        yield {} if name == _VERCEL_METADATA else {f"unreadable {name}": 1}
    elif name == _VERCEL_METADATA:
        for of_provider in filter(lambda each: isinstance(each, dict), value.values()):
            body = of_provider.get("usage") or of_provider.get("usageMetadata")
            if isinstance(body, dict):
                yield body
            yield {name: of_provider[name] for name in _IN_VERCEL_METADATA if name in of_provider}
    elif name == _LANGFUSE_COST:
        parts = (as_number(part, 10**6) or 0 for part in value.values())
        yield {"cost": value["total"] if "total" in value else sum(parts)} if value else {}
    elif name == _LANGFUSE_USAGE:
        yield _with_parts_inside(value)
    else:
        yield value if name in _WHOLE else {name.rpartition(".")[2]: value}


def _with_parts_inside(buckets: dict[str, Any]) -> dict[str, Any]:
    """Langfuse's `input` and `output` are what is left once their parts are taken out."""
    counts = {name: as_count(value) or 0 for name, value in buckets.items()}
    if "input" not in counts or counts.get("total") == counts["input"] + counts.get("output", 0):
        return buckets
    whole = dict(buckets)
    for side, starts in (("input", ("input_", "cache")), ("output", ("output_", "reasoning"))):
        parts = (n for n in counts if n.startswith(starts) and not _STAYS_INSIDE.search(n))
        if side in counts:
            whole[side] = counts[side] + sum(counts[name] for name in parts)
    return {"total": whole["input"] + whole["output"]} | whole if "output" in counts else whole
