"""`tierline policy status`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from tierline.cli.options import config_option, json_option

if TYPE_CHECKING:
    from tierline.learning.status import FloorStatus, Trial


@click.command()
@config_option
@click.option("--tenant", help="Only this tenant's floors.")
@json_option
def status(tenant: str | None, as_json: bool) -> None:
    """Show each floor's evidence, and about how many more labels it needs."""
    from tierline.cli.display import harmless
    from tierline.cli.policy_sources import Sources
    from tierline.learning.status import floor_statuses
    from tierline.steps.tutor import conditions_of
    from tierline.wire import to_json

    sources = Sources()
    found = sources.stored(None)
    floors = [
        entry
        for entry in floor_statuses(sources.database)
        if not tenant or tenant in (entry.tenants or [tenant])
    ]
    numbers = {
        (conditions_of(rule), rule.route[0], str(rule.floor)): number
        for number, rule in enumerate(found.policy.rules, start=1)
        if rule.floor
    }
    rules = [numbers.get((entry.when, entry.cheap_tier, str(entry.floor))) for entry in floors]
    unused = [number for number in numbers.values() if number not in rules]
    if as_json:
        shown = [
            {"rule": rule} | asdict(entry) | {"floor": entry.floor.model_dump(exclude_none=True)}
            for rule, entry in zip(rules, floors, strict=True)
        ]
        whole = {"version": found.version, "floors": shown, "rules_with_no_step": unused}
        click.echo(to_json(whole, indent=2))
        return
    click.echo(
        f"{found.version} is in force." + ("" if numbers or floors else " It has no `floor`.")
    )
    for rule, entry in zip(rules, floors, strict=True):
        click.echo("\n" + "\n  ".join(map(harmless, _lines(entry, rule))))
    for number in unused:
        click.echo(f"\nRule {number} has a floor, and no step has run under it yet.")


def _lines(entry: "FloorStatus", rule: int | None) -> Iterator[str]:
    from tierline.learning.status import EXAMPLE_MARGIN

    floor, counts, strong = entry.floor, entry.counts, entry.strong_tier or "no other tier"
    unit = "comparisons" if floor.min_agreement else "labels"
    where = f"rule {rule}" if rule else "not in the policy in force"
    tenants = ", ".join(entry.tenants) or "all tenants"
    yield f"{entry.workflow}/{entry.step} for {tenants} ({where}): {floor}"
    if certificate := entry.certificate:
        since = certificate.certified_at and certificate.certified_at.astimezone()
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
    yield from entry.notes


def _trial(entry: "FloorStatus", trial: "Trial", unit: str) -> str:
    version = f"version {trial.version} at " if trial.version else ""
    evidence = f"no later {unit} yet"
    if trial.mean_result is not None:
        evidence = f"{_result(entry, trial.mean_result)} on {trial.results} later {unit}"
    threshold = f"threshold {trial.threshold:.2f}" if trial.threshold >= 0.005 else "any confidence"
    return f"{version}{threshold}, {evidence}, {trial.escalation_rate:.1%} escalated"


def _result(entry: "FloorStatus", mean: float) -> str:
    if entry.floor.max_loss:
        return (
            f"{abs(mean) * 100:.1f} points {'above' if mean >= 0 else 'below'} {entry.strong_tier}"
        )
    return f"{mean:.1%} {entry.floor.measure.removeprefix('min_')}"
