"""Says what a replay rests on, and what it lacks."""

from typing import Any

from tierline_policies.replay.consequences import FEWEST_OF_EACH
from tierline_policies.replay.curve import FEWEST_AUDITS, Quality
from tierline_policies.replay.effects import Effects
from tierline_policies.replay.walk import Lack
from tierline_policies.routing.quality import Floor, Measure

_LABELS = (
    f"send labels with source census or sample, until they show {FEWEST_OF_EACH} right and "
    f"{FEWEST_OF_EACH} wrong answers and some of these changes; complaints are no sample"
)
_LACKS: dict[Lack, tuple[str, str]] = {
    "call": (
        "{} was not asked",
        f"run a canary, or a `floor` whose `audit.share` draws at least {FEWEST_AUDITS} such steps",
    ),
    "score": (
        "{}'s answer has no score of the kind that the threshold tests",
        "run the rule with a `floor`, or with any `min_confidence`",
    ),
    "judge": ("{} did not judge the answer by these criteria", "run a canary with this judge"),
    "gate": ("no gate on {} was asked", "run a canary with this gate"),
    "repair": ("{} was not asked to repair its answer", "run a canary, or set `repairs: 0`"),
    "erased": (
        "the answers are erased, so they cannot be compared",
        "replay later days, or keep content for longer",
    ),
    "outcome": ("the answer changes, with an unknown effect on the outcome", _LABELS),
    "failure": (
        "it fails under one of the policies only, with an unknown effect on the outcome",
        "see why with `tierline policy explain`, or run a canary",
    ),
    "later": (
        "the answer may change, and with it the steps that follow",
        "run a canary, since only a real run shows that",
    ),
}
MEASURE_NAMES: dict[Measure, str] = {
    "min_accuracy": "accuracy",
    "max_loss": "loss",
    "min_agreement": "agreement",
}


def as_written(measure: Measure, result: float) -> float:
    """A loss is written as a positive number."""
    return round(-result if measure == "max_loss" else result, 6) + 0.0


def in_words(floor: Floor, quality: Quality) -> str:
    return f"{MEASURE_NAMES[floor.measure]} {as_written(floor.measure, quality.mean):.1%}"


def evidence_for(floor: Floor) -> str:
    return "kept answers" if floor.min_agreement else "labels with source census or sample"


def gaps(effects: Effects) -> list[dict[str, Any]]:
    return [
        key._asdict()
        | {"lacks": lack, "tier": tier, "steps": count}
        | {"message": _LACKS[lack][0].format(tier), "remedy": _LACKS[lack][1]}
        for (key, lack, tier), count in effects.lacks.most_common()
        if count
    ]


def estimates(effects: Effects) -> list[dict[str, Any]]:
    rows = []
    for (key, source, tier), count in effects.estimates.most_common():
        message = "the changed answer's effect is that of right and wrong answers in history"
        if source == "audits":
            audits = [a for k, a in effects.audits.items() if (k.key, k.to_tier) == (key, tier)]
            message = f"{tier}'s call is estimated from {sum(map(len, audits)):,} random audits"
        rows.append(key._asdict() | {"from": source, "steps": count, "message": message})
    return rows
