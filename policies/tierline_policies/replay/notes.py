"""Says what a replay rests on, and what it lacks."""

from collections.abc import Mapping
from typing import Any

from tierline_policies.replay.consequences import FEWEST_OF_EACH
from tierline_policies.replay.curve import FEWEST_AUDITS, FEWEST_RESULTS
from tierline_policies.replay.effects import Effects
from tierline_policies.replay.floors import Cell, Setting
from tierline_policies.replay.walk import Lack
from tierline_policies.routing.quality import NEVER, Measure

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


def floors(settings: Mapping[Cell, Setting]) -> list[dict[str, Any]]:
    return [
        key._asdict()
        | {
            "rule": number,
            "measure": setting.floor.measure,
            "level": abs(setting.floor.level),
            "threshold": None if setting.threshold == NEVER else setting.threshold,
            "quality": setting.quality and as_written(setting.floor.measure, setting.quality.mean),
            "cheap_share": setting.cheap_share,
            "audit_share": setting.audit_share,
            "steps_as_they_ran": setting.steps_as_they_ran,
            "message": _on_floor(setting),
        }
        for (number, key), setting in settings.items()
    ]


def _on_floor(setting: Setting) -> str:
    if setting.steps_as_they_ran == setting.steps:
        return "the floor is as it was, so its steps keep the certificates that they had"
    if count := setting.steps_as_they_ran:
        kept = f"the steps that ran under this floor ({count:,}) keep their certificates"
        return f"{kept}. For the others, {_on_threshold(setting)}"
    return _on_threshold(setting)


def _on_threshold(setting: Setting) -> str:
    floor, quality = setting.floor, setting.quality
    fate = "so the strong tier answers every step, after the cheap one"
    if quality is None:
        what = "kept answers" if floor.min_agreement else "labels with source census or sample"
        return f"the floor needs at least {FEWEST_RESULTS} {what}, {fate}"
    if setting.threshold == NEVER:
        return f"no threshold is shown to meet {floor.measure} {abs(floor.level):g}, {fate}"
    return (
        f"the floor is replayed at a threshold of {setting.threshold:g}, with audits charged: "
        f"{MEASURE_NAMES[floor.measure]} {as_written(floor.measure, quality.mean):.1%}, and the "
        f"cheap tier serves {setting.cheap_share:.1%}. It serves only once certified, which takes "
        "a margin above the floor; until then both tiers are paid"
    )
