"""The floors that want labels, and each one's random sample."""

import json
from collections import Counter
from uuid import UUID

from tierline.auth.rights import Right
from tierline.base.errors import NotFound
from tierline.dashboard.blocks import Block, Empty, Part, badge, paged
from tierline.dashboard.page import Visit, page
from tierline.dashboard.pages.engineering.floors import page_of_learners
from tierline.dashboard.pages.product.typed_form import label_form, read_label
from tierline.dashboard.words import messages_in
from tierline.learning.label_sample import NO_RIGHT_ANSWER, Sample, floors_to_label, not_in_sample
from tierline.learning.learners import Learner, Setup
from tierline.learning.status import FloorStatus, floor_statuses
from tierline.reports.columns import Column, Row, Table
from tierline_policies.routing.quality import Floor

_NONE_LEFT = "No recent step is left to label. More come as tasks run."


def _in_words(floor: Floor | None) -> str:
    if floor and floor.max_loss:
        return f"Loses at most {floor.max_loss * 100:g} points"
    return f"At least {floor.level * 100:g}% right" if floor else ""


def _is_of(status: FloorStatus, learner: Learner, setup: Setup) -> bool:
    same = ("workflow", "step", "tenants", "cheap_tier")
    is_its_learner = all(getattr(status, name) == getattr(learner, name) for name in same)
    return is_its_learner and (status.when, status.floor) == (setup.when, setup.floor)


def _rule(setup: Setup, tenant: str | None) -> str:
    """One rule may list several tenants, and a tenant must not learn of the others."""
    conditions = json.loads(setup.when)
    if tenant and "tenant" in conditions:
        conditions["tenant"] = [tenant]
    return json.dumps(conditions)


def _row(status: FloorStatus, setup: Setup, tenant: str | None) -> Row:
    return {
        "step": f"{status.workflow} / {status.step}",
        "tenants": ", ".join(status.tenants) or "All",
        "floor": _in_words(status.floor),
        "state": status.state,
        "sample_labels": status.counts["sample_labels"],
        "census_labels": status.counts["census_labels"],
        "labels_needed": status.labels_needed,
        "when": _rule(setup, tenant),
        "id": setup.id,
    }


@page("/labels", "Labels", Right.READ_TASKS)
def show(visit: Visit) -> list[Block]:
    """A quality floor is proved on the right answers to a random sample of its steps."""
    learner_ids, links = page_of_learners(visit, visit.caller.tenant)
    floors = floors_to_label(visit.database, visit.caller.tenant, learner_ids=learner_ids)
    if not (floors or links):
        advice = (
            "A rule with a `min_accuracy` or `max_loss` floor appears here once its step has run."
        )
        if visit.caller.tenant:
            advice += " A floor that tenants share needs a key with no tenant."
        return [Empty("No floor wants labels", advice)]
    rows = []
    for status in floor_statuses(visit.database, visit.caller.tenant, learner_ids):
        if found := next((own for own in floors if _is_of(status, *own)), None):
            floors.remove(found)
            rows.append(_row(status, found[1], visit.caller.tenant))
    has_twins = max(Counter((row["step"], row["tenants"]) for row in rows).values(), default=0) > 1
    columns: tuple[Column | str, ...] = (
        Column("step", link=lambda row: f"/labels/{row['id']}"),
        "tenants",
        Column("labels_needed", "Needs about", "count", blank="Not on course"),
        "floor",
        *([Column("when", "Rule", "code")] if has_twins else []),
        badge("state"),
        "sample_labels",
        "census_labels",
    )
    about = "Choose a step to label. A certified floor still uses labels, to notice drift."
    table = Table("floors", "Floors", rows, columns, about=about, most_rows=500)
    return [paged(table, links)]


def _own_sample(visit: Visit) -> tuple[Learner, Sample]:
    setup_id = visit.path_params["floor_id"]
    for learner, setup in floors_to_label(visit.database, visit.caller.tenant, setup_id):
        return learner, Sample(visit.database, visit.project.config, setup, visit.caller.name)
    raise NotFound("there is no such floor in use; choose one on the Labels page")


@page("/labels/{floor_id}", "Label a sample", Right.READ_TASKS)
def show_floor(visit: Visit) -> list[Block]:
    """Steps are drawn at random. The model's answer is hidden, so that it cannot sway yours."""
    learner, sample = _own_sample(visit)
    step = sample.in_hand()
    context = {
        "learner": learner,
        "floor": _in_words(sample.setup.floor),
        "setup": sample.setup,
        "backlog": sample.backlog(),
        "step_id": step and step["id"],
        "messages": messages_in(step and step["request"]),
        "form": label_form(step and step["request"]),
    }
    return [Part("product/sample.html", context)]


def _step_id(visit: Visit) -> UUID:
    try:
        return UUID(visit.form.get("step_id", ""))
    except ValueError:
        raise not_in_sample() from None


@show_floor.action("draw", Right.RECORD_OUTCOMES)
def _draw(visit: Visit) -> str:
    return "" if _own_sample(visit)[1].draw() else _NONE_LEFT


@show_floor.action("label", Right.RECORD_OUTCOMES)
def _label(visit: Visit) -> str:
    _, sample = _own_sample(visit)
    step_id = _step_id(visit)
    label = NO_RIGHT_ANSWER
    if not visit.form.get("none_fits"):
        label = read_label(sample.request_of(step_id), visit.form)
    news = "Labelled." if sample.label(step_id, label) else "That step has its label, which stands."
    return news if sample.draw() else f"{news} {_NONE_LEFT}"


@show_floor.action("pass", Right.RECORD_OUTCOMES)
def _pass_on(visit: Visit) -> str:
    _, sample = _own_sample(visit)
    sample.pass_on(_step_id(visit))
    sample.draw()
    step = sample.in_hand()
    if step and step["id"] == _step_id(visit):
        return "No other step is left, so here it is again."
    return "Passed on. It stays in the sample until someone labels it."


@show_floor.action("take-back", Right.RECORD_OUTCOMES)
def _take_back(visit: Visit) -> str:
    _own_sample(visit)[1].take_back()
    return ""
