"""Each quality floor's evidence, and the alerts on quality."""

from dataclasses import asdict
from zoneinfo import ZoneInfo

from tierline.auth.rights import Right
from tierline.dashboard.blocks import Block, Empty, Notes, Part, Tiles, badge, paged
from tierline.dashboard.page import GROUPS, Visit, page
from tierline.learning.status import (
    FloorStatus,
    floor_statuses,
    learners_with_floors,
    quality_alerts,
    rule_numbers,
)
from tierline.learning.status_text import sentences, unit_of
from tierline.project.policies import current_version, load_policy
from tierline.reports.columns import Column, Row, Table

# Each floor takes time to work out, and each tenant may have one.
_LEARNERS_A_PAGE = 8
_MOST_ALERTS = 200
_MEASURES = {"min_accuracy": "Accuracy", "min_agreement": "Agreement", "max_loss": "Gain"}
_FILTERS = [each for each in GROUPS if each.name == "tenant"]


@page("/floors", "Quality floors", Right.READ_POLICIES, _FILTERS)
def show(visit: Visit) -> list[Block]:
    """A cheap tier serves under a floor only once later evidence has certified it."""
    database = visit.database
    learner_ids, links = page_of_learners(visit, visit.tenant)
    floors = floor_statuses(database, visit.tenant, learner_ids)
    version = current_version(database)
    rules, unused = rule_numbers(load_policy(database, version), floors) if version else ([], [])
    # A rule that seems unused may have its floor on another page.
    unused = [] if links else unused
    idle = Notes([f"Rule {n} has a floor, and no step has run under it yet." for n in unused])
    alerts = Table(
        "alerts",
        "Alerts",
        quality_alerts(database, _MOST_ALERTS),
        ("raised_at", Column("cause", tone=lambda row: "bad"), "message"),
        about="Drift, canaries that rolled back and failed evals, of all tenants.",
        when_empty="There has been no alert.",
        most_rows=10,
    )
    if not (floors or links):
        next_step = (
            "Submit tasks that reach it."
            if unused
            else "Give a rule `floor: {min_accuracy: 0.9}`, and run `tierline policy apply`. "
            "Its first tier then serves only once it is shown to be that good."
        )
        return [idle, Empty("No step has run under a floor", next_step), alerts]
    numbered = list(enumerate(zip(floors, rules, strict=True), start=1))
    overview = Table(
        "floors",
        "Floors",
        [_summary(number, entry, rule) for number, (entry, rule) in numbered],
        (
            "workflow",
            Column("step", link=lambda row: f"#floor-{row['number']}"),
            badge("state"),
            Column("tenants", blank="All"),
            Column("rule", form="count", blank="Not in force"),
            Column("cheap_tier", "Tier"),
            *("floor", Column("labels_needed", form="count")),
            Column("served_share", "Served", bar=True),
        ),
        about=f"Rules are those of {version}.",
    )
    cards = [_card(visit, number, entry) for number, (entry, _) in numbered]
    return [idle, paged(overview, links), alerts, *cards]


def page_of_learners(visit: Visit, tenant: str | None) -> tuple[list[str], dict[str, str]]:
    """Their ids, and links to the pages beside this one."""
    ids = learners_with_floors(visit.database, tenant)
    shown, links = visit.one_page_of(len(ids), _LEARNERS_A_PAGE, "Earlier floors", "More floors")
    return ids[shown], links


def _summary(number: int, entry: FloorStatus, rule: int | None) -> Row:
    return {
        "number": number,
        "workflow": entry.workflow,
        "step": entry.step,
        "tenants": ", ".join(entry.tenants),
        "rule": rule,
        "cheap_tier": entry.cheap_tier,
        "floor": f"{entry.floor.measure} {abs(entry.floor.level):g}",
        "state": entry.state,
        "labels_needed": entry.labels_needed,
        "served_share": entry.counts["served"] / (entry.counts["steps"] or 1),
        "audits_today": entry.audits_today,
    } | entry.counts


def _card(visit: Visit, number: int, entry: FloorStatus) -> Part:
    trials = [*filter(None, [entry.certificate]), *reversed(entry.trials)]
    leading = next((t for t in trials if t is entry.certificate or t.state == "testing"), None)
    counts, unit, measure = entry.counts, unit_of(entry), _MEASURES[entry.floor.measure]
    if entry.floor.max_loss:
        measure += f" on {entry.strong_tier}"
    figures = {
        "mean_result": leading and leading.mean_result,
        "labels_needed": entry.labels_needed,
        "labels": counts["census_labels"] + counts["sample_labels"],
        "audited": counts["audited"],
    }
    needed = Column("labels_needed", f"{unit.capitalize()} still needed", "count")
    tiles = Tiles(
        figures,
        {
            Column("mean_result", measure, "percent"): f"The floor is {entry.floor.level:.1%}",
            needed: "An estimate" if entry.labels_needed else "",
            Column("labels", "Unbiased labels"): f"Of the last {counts['steps']:,} steps",
            Column("audited", "Audits"): f"{entry.audits_today:,} drawn today",
        },
    )
    table = Table(
        f"trials-{number}",
        f"{entry.workflow} / {entry.step}"
        + f" for {', '.join(entry.tenants)}" * bool(entry.tenants),
        [asdict(trial) for trial in trials],
        (
            Column("opened_at", "Trial opened"),
            badge("state"),
            Column("version", form="count"),
            Column("threshold", form="number"),
            Column("results", unit.capitalize()),
            Column("mean_result", measure, "percent"),
            "escalation_rate",
            Column("share_of_proof", "Proof so far", "percent", bar=True),
            Column("why", "Ended because"),
        ),
    )
    context = {
        "number": number,
        "entry": entry,
        "tiles": tiles,
        "sentences": list(sentences(entry, ZoneInfo(visit.project.config.timezone))),
        "notes": Notes(entry.notes, "warning"),
        "trials": table,
    }
    return Part("engineering/floor.html", context)
