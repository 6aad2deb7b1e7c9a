"""A floor's status in words, for a terminal or a page."""

from collections.abc import Iterator
from datetime import tzinfo

from tierline.base.terminal import harmless
from tierline.learning.status import EXAMPLE_MARGIN, FloorStatus, Trial, rule_numbers
from tierline_policies.routing.policy import Policy


def unit_of(entry: FloorStatus) -> str:
    return "comparisons" if entry.floor.min_agreement else "labels"


def sentences(entry: FloorStatus, zone: tzinfo | None = None) -> Iterator[str]:
    """Without its `notes`."""
    floor, counts, strong = entry.floor, entry.counts, entry.strong_tier or "no other tier"
    unit = unit_of(entry)
    if certificate := entry.certificate:
        since = certificate.certified_at and certificate.certified_at.astimezone(zone)
        yield f"Certified since {since:%Y-%m-%d %H:%M}: {_trial(entry, certificate, unit)}."
    else:
        yield f"Not certified, so {strong} answers."
        if entry.state == "waiting" and entry.outlook:
            yield (
                f"The best threshold so far promises {_result(entry, entry.outlook['result'])}, "
                f"too near the floor or short of it to test. More {unit} may improve it."
            )
        elif entry.labels_needed:
            guess = f", if it is {EXAMPLE_MARGIN * 100:g} points better than the floor"
            yield (
                f"It needs about {entry.labels_needed} more {unit}"
                f"{guess if entry.state == 'waiting' else ''}."
            )
    for trial in entry.trials:
        if trial.state == "testing":
            more = f"about {trial.results_needed} more" if trial.results_needed else "not on course"
            yield f"On trial: {_trial(entry, trial, unit)}; {more}."
    ended = [trial for trial in entry.trials if trial.state in ("failed", "lapsed", "drifted")]
    if ended and not certificate:
        why = ended[-1].why or _trial(entry, ended[-1], unit)
        yield f"The last trial or certificate {ended[-1].state}: {why}."
    yield (
        f"Of the last {counts['steps']} steps, {entry.cheap_tier} served {counts['served']}, "
        f"{counts['audited']} of them audited ({entry.audits_today} drawn today). Labels: "
        f"{counts['census_labels']} census, {counts['sample_labels']} sample, "
        f"{counts['complaints']} complaint."
    )
    if floor.min_agreement:
        yield f"Agreement is not accuracy: where {strong} is wrong, an answer that agrees is too."


def _trial(entry: FloorStatus, trial: Trial, unit: str) -> str:
    version = f"version {trial.version} at " if trial.version else ""
    evidence = f"no later {unit} yet"
    if trial.mean_result is not None:
        evidence = f"{_result(entry, trial.mean_result)} on {trial.results} later {unit}"
    threshold = f"threshold {trial.threshold:.2f}" if trial.threshold >= 0.005 else "any confidence"
    return f"{version}{threshold}, {evidence}, {trial.escalation_rate:.1%} escalated"


def _result(entry: FloorStatus, mean: float) -> str:
    if entry.floor.max_loss:
        side = "above" if mean >= 0 else "below"
        return f"{abs(mean) * 100:.1f} points {side} {entry.strong_tier}"
    return f"{mean:.1%} {entry.floor.measure.removeprefix('min_')}"


def describe_floors(policy: Policy, version: str, floors: list[FloorStatus]) -> str:
    """For a terminal."""
    rules, unused = rule_numbers(policy, floors)
    parts = [f"{version} is in force." + ("" if unused or floors else " It has no `floor`.")]
    for rule, entry in zip(rules, floors, strict=True):
        where = f"rule {rule}" if rule else "not in the policy in force"
        tenants = ", ".join(entry.tenants) or "all tenants"
        heading = f"{entry.workflow}/{entry.step} for {tenants} ({where}): {entry.floor}"
        lines = [heading, *sentences(entry), *entry.notes]
        parts.append("\n  ".join(map(harmless, lines)))
    parts += [f"Rule {number} has a floor, and no step has run under it yet." for number in unused]
    return "\n\n".join(parts)
