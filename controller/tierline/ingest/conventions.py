"""What a span's attributes say of a call, under the names of each tracing library."""

import re
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tierline.base.text import for_name
from tierline.ingest.delivery import Span
from tierline.ingest.span_usage import USAGE_PREFIXES, read_span_usage
from tierline.wire.model import Usage
from tierline.wire.usage import as_count, as_number, fullest

TOKEN_COLUMNS = (
    "input_tokens",
    "output_tokens",
    "cached_input_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)
_USAGE_DETAILS = ("parts", "server_tools", "billed_region", "doubts")
_MOST_USD = 10**6
_SERVICE_TIER = re.compile(r'"service_?[tT]ier": ?"(\w+)"')
# In an error's type or message: the caller, or a gateway, stopped waiting for a model at work.
_GIVEN_UP = re.compile(
    r"(?<!connect)(?<!pool)time.?out|timed.?out|deadline|cancel|abort|generatorexit|incomplete"
    r"|remoteprotocol|readerror|econnreset|\b5(04|24)\b"
    # A client raises these over an answer that it has received.
    r"|finishreason|validation.?error|pars(e|er|ing).?(error|exception)|jsondecode"
    r"|no(object|output|content)generated|unexpectedmodelbehavior",
    re.IGNORECASE,
)
_REFUSED = re.compile(
    r"(^|code.{0,3}|status.{0,3}|http.{0,3})4\d\d\b|rate.?limit|bad.?request|authentic|permission"
    r"|not.?found|throttl|connect(error|timeout)",
    re.IGNORECASE,
)
# Any other failure that took longer had probably reached a model.
_LONGEST_REFUSAL_US = 5 * 10**6

_LABELS = {
    "tierline.task.key": "key",
    "tierline.tenant": "tenant",
    "tierline.feature": "feature",
    "tierline.workflow": "workflow",
}
# Of a field's names, the first that a span has counts.
_FIELDS = {
    "operation": "langsmith.span.kind gen_ai.operation.name llm.request.type "
    "openinference.span.kind traceloop.span.kind ai.operationId langfuse.observation.type",
    "step": "tierline.step",
    "agent": "gen_ai.agent.name",
    "tool": "gen_ai.tool.name tool.name ai.toolCall.name traceloop.entity.name",
    "provider": "langsmith.metadata.ls_provider gen_ai.provider.name llm.provider gen_ai.system "
    "llm.system ai.model.provider",
    "model": "gen_ai.request.model llm.model_name embedding.model_name ai.model.id "
    "langfuse.observation.model.name",
    "response_model": "gen_ai.response.model ai.response.model",
    "response_id": "gen_ai.response.id ai.response.id",
    "address": "server.address gen_ai.openai.api_base openai.api_base",
    "port": "server.port",
    "service_tier": "openai.response.service_tier gen_ai.openai.response.service_tier "
    "gen_ai.response.service_tier",
    "asked_service_tier": "openai.request.service_tier gen_ai.openai.request.service_tier",
    "error": "error.type",
    "first_chunk_s": "gen_ai.response.time_to_first_chunk "
    "gen_ai.client.operation.time_to_first_chunk",
    "figured_usd": "operation.cost gen_ai.cost.total_cost litellm.cost.total",
    "settings": "llm.invocation_parameters langfuse.observation.model.parameters "
    "ai.response.providerMetadata",
}
# Least preferred first, so that a better name overwrites a worse one.
_FIELD_OF = {name: field for field, names in _FIELDS.items() for name in reversed(names.split())}
_KNOWN_NAMES = frozenset(_FIELD_OF)
_ROLES = {
    name: role
    for role, names in {
        "chat": "chat text_completion completion generate_content call_llm llm generation "
        "responses dogenerate dostream",
        "embeddings": "embeddings embedding doembed",
        "rerank": "rerank reranker dorerank",
        "tool": "execute_tool tool toolcall",
    }.items()
    for name in names.split()
}


class Work(NamedTuple):
    """Stored by position, so a new field goes last and has a default."""

    role: str
    """chat, embeddings, rerank, tool, or `agent` for any other span that has usage."""
    step: str
    error: str | None
    scope: str = ""
    provider: str | None = None
    model: str | None = None
    response_model: str | None = None
    response_id: str | None = None
    host: str | None = None
    port: int | None = None
    service_tier: str | None = None
    first_chunk_us: int | None = None
    tokens: list[int] | None = None
    """In the order of TOKEN_COLUMNS."""
    reported_usd: str | None = None
    details: dict[str, Any] | None = None
    """What few calls have: the rest of their `Usage`, `is_cut`, `is_blind_to_cache`, and
    `figured_usd`, the library's own reckoning. None on a span that schema 0002 stored."""

    def detail(self, name: str) -> Any:
        return self.details.get(name) if self.details else None

    @property
    def usage(self) -> Usage:
        figures: dict[str, Any] = dict(zip(TOKEN_COLUMNS, self.tokens or (0, 0), strict=False))
        if self.details:
            figures |= {name: self.details[name] for name in _USAGE_DETAILS if name in self.details}
        return Usage(**figures, service_tier=self.service_tier, reported_usd=self.reported_usd)

    def filled_from(self, other: "Work") -> "Work":
        """With what only another record of the same call has."""
        filled = Work._make(b if a is None else a for a, b in zip(self, other, strict=True))
        details = (other.details or {}) | (self.details or {})
        if self.tokens and other.tokens:
            tokens, usd, of_usage = _stored(fullest(self.usage, other.usage))
            filled, details = filled._replace(tokens=tokens, reported_usd=usd), details | of_usage
            # An agent's span only adds up what it was told.
            if any(w.role == "chat" and not w.detail("is_blind_to_cache") for w in (self, other)):
                details.pop("is_blind_to_cache", None)
        return filled._replace(error=self.error, details=details)


def labels_in(attributes: dict[str, Any]) -> dict[str, str]:
    if _LABELS.keys().isdisjoint(attributes):
        return {}
    return {key: label for name, key in _LABELS.items() if (label := as_name(attributes.get(name)))}


@lru_cache(maxsize=1024)
def _fields_among(names: frozenset[str]) -> list[tuple[str, str]]:
    fields = [(_FIELD_OF[name], name) for name in _FIELD_OF if name in names]
    # Any HTTP span has these.
    return fields if any(field not in ("address", "port", "error") for field, _ in fields) else []


def work_of(span: Span) -> Work | None:
    attributes = span.attributes
    fields = _fields_among(_KNOWN_NAMES.intersection(attributes))
    usage_names = [name for name in attributes if name.startswith(USAGE_PREFIXES)]
    if not (fields or usage_names):
        return None
    said = {field: value for field, name in fields if (value := attributes[name]) is not None}
    operation = (as_name(said.get("operation")) or "").lower()
    role = _ROLES.get(operation) or _ROLES.get(operation.rpartition(".")[2])
    # LangSmith calls a prompt template `chat`, and copies usage to any step that passes it on.
    if role is None and "langsmith.span.kind" in attributes:
        return None
    error = as_name(said.get("error")) or ("error" if span.status == "ERROR" else None)
    step, model = as_name(said.get("step")), as_name(said.get("model"))
    provider, response_model = as_name(said.get("provider")), as_name(said.get("response_model"))
    usage, is_blind = read_span_usage(
        span,
        usage_names,
        provider or "",
        f"{model} {response_model}",
        is_input_only=role in ("embeddings", "rerank"),
    )
    tokens, usd, details = _stored(usage)
    if role == "tool":
        name = step or as_name(said.get("tool")) or "tool"
        fee = usd if usage and usage.reported_usd else None
        return Work(role, name, error, tokens=tokens, reported_usd=fee, details=details)
    if role is None:
        if operation in ("", "unknown") and (model or tokens):
            role = "chat"
        elif tokens or usd:
            role = "agent"
        else:
            return None
    if role == "chat" and tokens and not (all(tokens[:2]) or usd):
        details["doubts"] = [*details.get("doubts", []), "one of its two token counts is 0"]
    first_chunk_s = as_number(said.get("first_chunk_s"), 86_400)
    response_id = as_name(said.get("response_id"))
    if is_blind:
        details["is_blind_to_cache"] = True
    if figured_usd := as_number(said.get("figured_usd"), _MOST_USD):
        details["figured_usd"] = f"{figured_usd:.12f}"
    if error and _was_cut(span, error, bool(not tokens and (first_chunk_s or response_id))):
        details["is_cut"] = True
    asked = _SERVICE_TIER.search(str(said.get("settings", "")))
    service_tier = said.get("service_tier") or (usage and usage.service_tier)
    host, port = _host_and_port(as_name(said.get("address")))
    return Work(
        role,
        step or as_name(said.get("agent")) or role,
        error,
        span.scope[:256].replace("\0", ""),
        provider,
        model,
        response_model,
        response_id,
        host,
        port or as_count(said.get("port")),
        as_name(service_tier or said.get("asked_service_tier") or (asked and asked[1])),
        None if first_chunk_s is None else round(first_chunk_s * 10**6),
        tokens,
        usd,
        details,
    )


def _was_cut(span: Span, error: str, has_begun: bool) -> bool:
    """Whether a model may have worked on a call that failed, and so have been billed."""
    said = f"{error} {span.status_message}"
    if has_begun or _GIVEN_UP.search(said):
        return True
    return span.end_us - span.start_us > _LONGEST_REFUSAL_US and not _REFUSED.search(said)


def _stored(usage: Usage | None) -> tuple[list[int] | None, str | None, dict[str, Any]]:
    """As `Work` keeps it."""
    if usage is None:
        return None, None, {}
    tokens = [getattr(usage, column) for column in TOKEN_COLUMNS]
    usd = None if usage.reported_usd is None else f"{usage.reported_usd:.12f}"
    details = {name: value for name in _USAGE_DETAILS if (value := getattr(usage, name))}
    if usage.doubts:
        details["doubts"] = list(usage.doubts)
    # Zeros are what a framework writes when the server told it nothing.
    return tokens if any(tokens[:2]) else None, usd, details


def as_name(value: Any) -> str | None:
    if type(value) is not str:
        return str(value) if type(value) is int else None
    name = value.strip()[:256]
    return (name if name.isprintable() else for_name(name)) or None


@lru_cache(maxsize=1024)
def _host_and_port(address: str | None) -> tuple[str | None, int | None]:
    """Nothing else of a URL is kept, since it may hold a key."""
    if not address:
        return None, None
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        return parts.hostname or address, parts.port
    except ValueError:
        return address.rpartition("@")[2].partition("/")[0] or None, None
