"""Who learns from a step, under which setup, and what a step leaves for it to learn from."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal
from uuid import UUID

from pydantic import BaseModel

from tierline.base.payloads import fingerprint
from tierline.config.model import Config
from tierline.wire.model import Message, ModelAnswer
from tierline_policies.routing.answers import Choice, comparable
from tierline_policies.routing.policy import Rule
from tierline_policies.routing.quality import Floor

if TYPE_CHECKING:
    from tierline_policies.learned.gate import GateModel
    from tierline_policies.learned.head import Head

_HEAD_CHARS, _TAIL_CHARS = 6000, 2000


class Learner(BaseModel, frozen=True):
    """One step of one group of tenants, and what scores its cheap answers."""

    workflow: str
    step: str
    tenants: tuple[str, ...]
    """Empty for all."""
    kind: Literal["head", "gate", "confidence"]
    cheap_tier: str
    embedding_tier: str | None

    @classmethod
    def under(
        cls, rule: Rule, config: Config, workflow: str, step: str, tenant: str
    ) -> "Learner | None":
        """None for a rule that learns nothing."""
        tiers = config.tiers
        learned = [name for name in rule.route if name in tiers and tiers[name].is_learned]
        if not (learned or rule.gate or rule.floor):
            return None
        return cls(
            workflow=workflow,
            step=step,
            tenants=config.learning.tenants_with(tenant),
            kind="head" if learned else "gate" if rule.gate else "confidence",
            cheap_tier=(learned or rule.route)[0],
            embedding_tier=learned[0] if learned else rule.gate.tier if rule.gate else None,
        )

    @cached_property
    def id(self) -> str:
        return fingerprint(list(self.model_dump().values()))

    def population(self, rule: Rule, config: Config, route: list[str], prompt: str) -> str:
        """A digest of all that decides which steps come, and how each tier answers them."""
        tiers = [(name, config.tiers[name].identity(None)) for name in sorted(route)]
        return fingerprint([self.id, conditions_of(rule), tiers, prompt])

    def __str__(self) -> str:
        return f"{self.workflow}/{self.step} for {', '.join(self.tenants) or 'all tenants'}"


class Setup(BaseModel, frozen=True):
    """A learner under one rule, prompt and pair of tiers."""

    population: str
    prompt_fingerprint: str
    strong_tier: str | None
    when: str
    choices: dict[str, Choice] = {}
    is_free_text: bool = False
    floor: Floor | None = None
    skip_below: float = 0
    compare: str | None = None

    @cached_property
    def id(self) -> str:
        # Audits can be tuned without the loss of a certificate.
        floor = self.floor and [self.floor.measure, self.floor.level, self.floor.confidence_level]
        return fingerprint([self.population, floor, float(self.skip_below), self.compare])


@dataclass(frozen=True)
class Version:
    embedder: str
    model: "Head | GateModel"
    size_bytes: int = 0


@dataclass(frozen=True)
class Certificate:
    id: int
    threshold: float
    cheap_fingerprint: str


@dataclass(frozen=True)
class Standing:
    version: Version | None = None
    """The certificate's, or else the newest."""
    certificate: Certificate | None = None
    audits_today: int = 0


@dataclass(frozen=True)
class Example:
    """A step as far as the cheap tier's part, as columns of `tierline.examples`."""

    source_id: UUID
    task_id: UUID
    data_classes: list[str]
    text: str
    is_sampled: bool
    certificate_id: int | None
    embedding: bytes | None = None
    embedder: str | None = None
    cheap_answer: str | None = None
    cheap_confidence: float | None = None
    cheap_fingerprint: str | None = None
    is_cut_off: bool = False
    cheap_passed: bool | None = None
    is_served: bool = False


def conditions_of(rule: Rule) -> str:
    return json.dumps(rule.when.model_dump(mode="json", exclude_defaults=True))


def input_text(messages: list[Message]) -> str:
    """The user's last message, and what follows it. Earlier turns are mostly fixed examples."""
    last = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    texts = []
    for message in messages[last:]:
        content = None if message["role"] in ("system", "developer") else message.get("content")
        parts = content if isinstance(content, list) else [{"text": content}]
        texts += [text for part in parts if isinstance(text := part.get("text"), str)]
    return shortened("\n".join(texts))


def written(answer: ModelAnswer) -> str:
    calls = [f"{call.name} {comparable(call.arguments)}" for call in answer.tool_calls]
    return shortened("\n".join(calls) or answer.text)


def shortened(text: str) -> str:
    """Its start and its end, in a form that Postgres stores as it is."""
    if len(text) > _HEAD_CHARS + _TAIL_CHARS:
        text = text[:_HEAD_CHARS] + text[-_TAIL_CHARS:]
    return text.encode(errors="replace").decode().replace("\x00", " ")
