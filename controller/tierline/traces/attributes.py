"""Tells the attributes that describe a call from those that may hold what was said in it.

Every framework has its own names for prompts, so text is plain only under a name known to be so.
"""

import fnmatch
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tierline.config.model import Traces

_PLAIN_TEXT = (
    *("tierline.task.*", "tierline.tenant", "tierline.feature", "tierline.workflow"),
    *("tierline.step", "service.*", "telemetry.*", "deployment.*", "cloud.*", "host.name", "k8s.*"),
    *("error.type", "server.address", "network.*", "url.scheme", "http.route", "http.method"),
    *("http.request.method", "db.system", "db.system.name", "db.operation.name", "rpc.system"),
    *("rpc.service", "rpc.method"),
    *("gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.system", "gen_ai.usage.*"),
    *("gen_ai.request.model", "gen_ai.response.model", "gen_ai.response.id", "gen_ai.output.type"),
    *("gen_ai.response.finish_reasons", "gen_ai.conversation.id", "gen_ai.agent.id"),
    *("gen_ai.agent.name", "gen_ai.tool.name", "gen_ai.tool.type", "gen_ai.tool.call.id"),
    *("gen_ai.workflow.name", "*.service_tier", "llm.request.type", "llm.token_count.*"),
    *("llm.usage.*", "llm.cost.*", "llm.model_name", "llm.provider", "llm.system", "tool.name"),
    *("embedding.model_name", "openinference.span.kind", "traceloop.span.kind"),
    *("traceloop.workflow.name", "traceloop.entity.name", "langsmith.span.kind"),
    *("langsmith.metadata.usage_metadata", "ai.operationId", "ai.model.*", "ai.toolCall.name"),
    *("langfuse.observation.type", "langfuse.observation.model.name"),
    *("langfuse.observation.usage_details", "langfuse.observation.cost_details"),
)


class AttributeSorter:
    def __init__(self, keeps_content: bool, plain_names: tuple[str, ...]) -> None:
        patterns = map(fnmatch.translate, (*_PLAIN_TEXT, *plain_names))
        self._is_plain_name = lru_cache(maxsize=4096)(re.compile("|".join(patterns)).match)
        self.keeps_content = keeps_content

    def sort(self, attributes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """The columns `attributes` and `content`. Without `prompts`, content is dropped."""
        plain, content = {}, {}
        for name, value in attributes.items():
            if isinstance(value, int | float) or self._is_plain_name(name):
                plain[name] = _for_json(value)
            elif self.keeps_content:
                content[name] = _for_json(value)
        return plain, content or None


_sorter = lru_cache(maxsize=8)(AttributeSorter)


def sorter_for(settings: Traces) -> AttributeSorter:
    return _sorter(settings.prompts, tuple(settings.keep_attributes))


def _for_json(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return value if abs(value) < 2**64 else "(too large)"
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, Mapping):
        return {name: _for_json(item) for name, item in value.items()}
    return value.hex() if isinstance(value, bytes) else value
