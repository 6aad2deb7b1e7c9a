"""Holds the open-ended names in a policy's rules against those that are in use."""

import re
from collections.abc import Collection, Iterator
from difflib import SequenceMatcher

from tierline_policies.lint.findings import Finding, Kind
from tierline_policies.lint.usage import Usage
from tierline_policies.routing.conditions import When
from tierline_policies.routing.policy import Policy

_KINDS = ("classify", "extract", "generate", "plan")
_ALIKE = 0.75
_SHORTEST_WORD = 4
_MOST_NAMES_LISTED = 10


def misspelt_names(policy: Policy, usage: Usage) -> Iterator[Finding]:
    for index, rule in enumerate(policy.rules):
        for fact, known in (
            ("step", {step.name for step in usage.steps_of(rule.when.workflow)}),
            ("kind", {*_KINDS, *usage.kinds}),
            ("tenant", {"default", *usage.tenants}),
            ("feature", set(usage.features)),
        ):
            for position, name in enumerate(getattr(rule.when, fact) or []):
                if name not in known and (doubt := _doubt(fact, name, known, rule.when, usage)):
                    kind, words, is_note = doubt
                    location = ("rules", index, "when", fact, position)
                    yield Finding(kind, location, f"{fact} '{name}' {words}", is_note=is_note)


def _doubt(
    fact: str, name: str, known: Collection[str], when: When, usage: Usage
) -> tuple[Kind, str, bool] | None:
    """Its kind, its words, and whether it is only a note."""
    is_in_code = fact in ("step", "kind")
    if is_in_code and name in usage.other_texts:
        return None
    unused = "is in no workflow's code or stored task" if is_in_code else "has had no task"
    if alike := [other for other in sorted(known) if _likeness(name, other) >= _ALIKE]:
        meant = max(alike, key=lambda other: _likeness(name, other))
        return "unknown_name", f"{unused}; did you mean '{meant}'?", False
    if fact == "step" and (owners := {s.workflow or "" for s in usage.steps if s.name == name}):
        words = f"is not of {' or '.join(when.workflow or [])}; it is a step of {min(owners)}"
        return "unused_name", words, False
    if not (usage.has_run or (is_in_code and usage.steps)):
        return None
    listed = sorted(known)[:_MOST_NAMES_LISTED] + ["..."] * (len(known) > _MOST_NAMES_LISTED)
    # Tenants and features come from outside, so a rule may rightly wait for a new one.
    is_sure = is_in_code and usage.has_run and not usage.computes_names
    return "unused_name", f"{unused}; those in use are: {', '.join(listed) or 'none'}", not is_sure


def _likeness(one: str, other: str) -> float:
    """Of the word in which they differ. `team-b` beside `team-a`, or `eu2` beside `eu1`, is new."""
    words, others = (re.findall(r"[^\W\d_]+|\d+", name.casefold()) for name in (one, other))
    if "".join(words) == "".join(others):
        return 1 if words else 0
    differing = [pair for pair in zip(words, others, strict=False) if pair[0] != pair[1]]
    if len(words) != len(others) or len(differing) != 1:
        return 0
    [(word, its)] = differing
    if word.isdigit() or max(len(word), len(its)) < _SHORTEST_WORD:
        return 0
    return SequenceMatcher(None, word, its).ratio()
