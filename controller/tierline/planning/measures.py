"""What stored traffic shows of a step, and of a tier on it. None is not measured."""

import json
from collections import Counter
from collections.abc import Container, Sequence

from tierline.planning.origins import Candidate
from tierline.planning.sample import Call
from tierline.planning.traffic import StoredStep
from tierline_policies.routing.answers import comparable

FEWEST_ANSWERS = 20


def mean_tokens(step: StoredStep, name: str, learned: Container[str | None]) -> float | None:
    """A learned tier reads no system prompt and writes nothing, so it speaks only if none other."""
    counted = {tier: sums for tier, sums in step.by_tier.items() if sums["counted"] > 0}
    sums = [s for tier, s in counted.items() if tier not in learned] or list(counted.values())
    return sum(s[name] for s in sums) / sum(s["counted"] for s in sums) if sums else None


def p95_tokens(step: StoredStep, learned: Container[str], *names: str) -> Candidate | None:
    """Tiers are sampled unevenly, so each call stands for its part of its tier's answers."""
    sized = [c for c in step.calls if c["state"] == "accepted" and c["input_tokens"] is not None]
    sized = [call for call in sized if call["tier"] not in learned] or sized
    sampled = Counter(call["tier"] for call in sized)
    weights = {t: max(step.by_tier[t]["served"], count) / count for t, count in sampled.items()}
    left = 0.95 * sum(weights[call["tier"]] for call in sized)
    for tokens, tier in sorted((sum(c[name] or 0 for name in names), c["tier"]) for c in sized):
        if (left := left - weights[tier]) <= 1e-6:
            return tokens, "measured", f"{len(sized):,} calls"
    return None


def speeds(
    steps: Sequence[StoredStep], tier: str, *, writes: bool
) -> tuple[float | None, float | None]:
    """Tokens a second, of prefill and of output."""
    sums = [step.by_tier[tier] for step in steps if tier in step.by_tier]

    def rate(part: str) -> float | None:
        ms = sum(own[f"{part}_ms"] for own in sums)
        return (sum(own[f"{part}_tokens"] for own in sums) * 1000 / ms or None) if ms > 0 else None

    if writes and rate("decode"):
        return rate("prefill"), rate("decode")
    # An answer that came whole tells only how long all of it took.
    tokens = "output_tokens" if writes else "input_tokens"
    calls = [c for step in steps for c in _answers(step, tier) if c["inference_ms"] and c[tokens]]
    if not calls:
        return None, None
    whole = sum(c[tokens] for c in calls) * 1000 / sum(c["inference_ms"] for c in calls)
    return (None, whole) if writes else (whole, None)


def call_s(step: StoredStep, tier: str, part: str) -> float | None:
    """The mean of `network_ms` or `inference_ms`."""
    times = [call[part] for call in _answers(step, tier) if call[part] is not None]
    return sum(times) / len(times) / 1000 if times else None


def quality(step: StoredStep, tier: str) -> Candidate | None:
    """Of first answers only: what is escalated to a tier is harder than the step as a whole."""
    answers = [call for call in _answers(step, tier) if call["is_first"]]
    accepted = [call for call in answers if call["state"] == "accepted"]
    labelled = [call for call in accepted if call["answer"]]
    if len(labelled) >= FEWEST_ANSWERS:
        right = sum(_is_right(call, step.rule.get("compare")) for call in labelled)
        return right / len(labelled), "measured", f"accuracy of {len(labelled):,} labelled answers"
    # Where nothing could reject an answer, that all were accepted says nothing.
    was_tested = len(accepted) < len(answers) or any(call["was_checked"] for call in answers)
    if was_tested and len(answers) >= FEWEST_ANSWERS:
        how = f"acceptance of {len(answers):,} first answers, which is not accuracy"
        return len(accepted) / len(answers), "measured", how
    return None


def _answers(step: StoredStep, tier: str) -> list[Call]:
    return [c for c in step.calls if c["tier"] == tier and c["state"] in ("accepted", "rejected")]


def _is_right(call: Call, compare: str | None) -> bool:
    label = json.loads(call["label"])
    # On free text, true and false are verdicts on the answer.
    if isinstance(label, bool) and not (call["verdict_request"] or {}).get("output_schema"):
        return label
    return comparable(call["answer"].get("text", ""), compare) == comparable(label, compare)
