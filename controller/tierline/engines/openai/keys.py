"""An `openai` tier's keys in tierline.yaml."""

from typing import Literal

from tierline.base.validation import Name
from tierline.config.tier import HttpAddress, RemoteTier
from tierline.wire.dialects import DIALECTS, DialectName

_DIALECTS_BY_DOMAIN: dict[str, DialectName] = {
    "api.openai.com": "openai",
    "openai.azure.com": "azure",
    "cognitiveservices.azure.com": "azure",
    "services.ai.azure.com": "azure",
    "openrouter.ai": "openrouter",
}


class OpenAIKeys(RemoteTier):
    engine: Literal["openai"]
    api_version: Name | None = None
    """For Azure's older addresses."""
    dialect: DialectName | None = None
    """By default it is known from the host for OpenAI, Azure and OpenRouter, or else `generic`."""
    metrics_url: HttpAddress | None = None
    """By default `/metrics` in place of `/v1`. Only the server's own host gets the key."""

    def _check_keys(self) -> None:
        super()._check_keys()
        dialect = self.dialect_name
        if self.api_version and dialect != "azure":
            raise ValueError("`api_version` is for Azure only; remove it, or add `dialect: azure`")
        if self.metrics_url and not DIALECTS[dialect].queue_metric:
            known = ", ".join(name for name, each in DIALECTS.items() if each.queue_metric)
            raise ValueError(f"`metrics_url` needs a `dialect` with metrics; use one of: {known}")
        if dialect == "ollama" and self.context_tokens is None:
            raise ValueError(
                "Ollama cuts a long prompt without saying so; "
                "add `context_tokens`, equal to its OLLAMA_CONTEXT_LENGTH"
            )

    @property
    def dialect_name(self) -> DialectName:
        host = f".{self.provider}"
        guesses = (name for end, name in _DIALECTS_BY_DOMAIN.items() if host.endswith(f".{end}"))
        return self.dialect or next(guesses, "generic")

    @property
    def is_hosted(self) -> bool:
        return super().is_hosted and not DIALECTS[self.dialect_name].is_self_hosted

    @property
    def waives_empty_answers(self) -> bool:
        return self.dialect_name == "openrouter"
