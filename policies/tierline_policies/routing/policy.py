"""A policy: rules that say which tiers get a step, and which of their answers will do."""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from tierline_policies.routing.conditions import Names, Strict, When
from tierline_policies.routing.quality import Floor, Gate, Pattern

OutOfMoney = Literal["fail", "local", "wait"]
Location = tuple[str | int, ...]


def _is_identifier(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise ValueError(f"{name!r:.60} is not a plain name; use letters, digits, `-`, `_` and `.`")
    return name


Identifier = Annotated[str, AfterValidator(_is_identifier)]


class Judge(Strict):
    tier: str
    criteria: str = "The answer is correct and complete, and follows the instructions."
    max_output_tokens: int = Field(default=200, ge=1)


class Rule(Strict):
    """Its `fallback`, `repairs` and `out_of_money` override the policy's; `fallback` by tier."""

    when: When = When()
    route: Names
    fallback: dict[str, Names] = {}
    min_confidence: float | None = Field(default=None, gt=0, le=1)
    judge: Judge | None = None
    repairs: int | None = Field(default=None, ge=0, le=5)
    out_of_money: OutOfMoney | None = None
    floor: Floor | None = None
    gate: Gate | None = None
    compare: Pattern | None = None
    """Finds the part of a free-text answer that is compared with a label or another answer."""

    @model_validator(mode="after")
    def _guards_one_tier(self) -> Self:
        for key in ("floor", "gate"):
            if getattr(self, key) and (len(self.route) != 2 or self.route[0] == self.route[1]):
                raise ValueError(
                    f"a {key} stands between two tiers; write `route: [cheap, strong]`"
                )
        for key in ("min_confidence", "judge"):
            if self.floor and getattr(self, key):
                raise ValueError(f"the floor decides which answers will do; remove `{key}`")
        if self.compare and not (self.floor or self.gate):
            raise ValueError("`compare` is for a `floor` or a `gate`; add one, or remove it")
        return self


class Policy(Strict):
    name: Identifier
    rules: list[Rule] = Field(min_length=1)
    fallback: dict[str, Names] = {}
    """For a tier, those to try before the rest of the route when it is down or full."""
    repairs: int = Field(default=1, ge=0, le=5)
    """How often the last tier is asked again after a rejected answer, at most 5."""
    out_of_money: OutOfMoney = "fail"
    """What a step does when a cap is spent."""

    def body(self) -> dict[str, Any]:
        # Without defaults, a field added in a later release leaves old versions' names alone.
        return self.model_dump(mode="json", exclude_defaults=True)

    @cached_property
    def version(self) -> str:
        """The name and a digest of the rules: equal policies have one version everywhere."""
        digest = hashlib.sha256(json.dumps(self.body(), sort_keys=True).encode()).hexdigest()
        return f"{self.name}@{digest[:8]}"

    @cached_property
    def facts_tested(self) -> frozenset[str]:
        """Some facts cost a query, which is made only for a policy that asks."""
        return frozenset(fact for rule in self.rules for fact, _, _ in rule.when.conditions())

    def tier_mentions(self) -> Iterator[tuple[Location, str]]:
        """Every tier named, with the path to where it stands."""
        holders: list[tuple[Location, Rule | Policy]] = [((), self)]
        for index, rule in enumerate(self.rules):
            holders.append((("rules", index), rule))
            for position, tier in enumerate(rule.route):
                yield ("rules", index, "route", position), tier
            for fact, about, _ in rule.when.conditions():
                if about:
                    yield ("rules", index, "when", fact, about), about
            if rule.judge:
                yield ("rules", index, "judge", "tier"), rule.judge.tier
            if rule.gate:
                yield ("rules", index, "gate", "tier"), rule.gate.tier
        for path, holder in holders:
            for tier, fallbacks in holder.fallback.items():
                for name in (tier, *fallbacks):
                    yield (*path, "fallback", tier), name

    def misuses_of(self, learned: set[str]) -> Iterator[tuple[Location, str]]:
        """What these learned tiers are asked to do and cannot, and the other way round."""
        holders: list[tuple[Location, Rule | Policy]] = [((), self)]
        for index, rule in enumerate(self.rules):
            at = ("rules", index)
            holders.append((at, rule))
            if len(learned.intersection(rule.route)) > 1:
                yield (*at, "route"), "a route takes one learned tier; remove the others"
            if rule.judge and rule.judge.tier in learned:
                yield (*at, "judge"), "a learned tier cannot judge; name another, or use `gate`"
            if rule.gate and rule.gate.tier not in learned:
                yield (*at, "gate"), "a gate needs a tier with `engine: learned`; name one"
            if rule.gate and learned.intersection(rule.route):
                yield (*at, "gate"), "a learned tier scores its own answers; remove `gate`"
            if rule.floor and rule.route[-1] in learned:
                yield (*at, "route"), "the learned tier is the cheap one; put it first"
        for path, holder in holders:
            for tier, fallbacks in holder.fallback.items():
                if learned.intersection(fallbacks):
                    problem = "a learned tier cannot be a fallback; put it on the `route`"
                    yield (*path, "fallback", tier), problem
