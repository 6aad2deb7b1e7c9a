"""Each step's cost-quality curve, with today's policy on it."""

import math
import re
import shlex
from decimal import Decimal
from typing import Any

from tierline.auth.rights import Right
from tierline.base.errors import InvalidRequest
from tierline.dashboard.blocks import Block, Chart, Column, Empty, Notes, Part, Row, Table
from tierline.dashboard.cells import sentence
from tierline.dashboard.page import DAYS, GROUPS, Action, Filter, Page, Visit
from tierline.dashboard.pages.engineering.tunings import Question, Tunings
from tierline.project.policies import current_version, load_policy
from tierline_policies.replay.notes import MEASURE_NAMES
from tierline_policies.routing.quality import MEASURES

_MEASURE = Filter("measure", "Floor", ("automatic", *MEASURES))
_LEVEL = Filter("level", "Level, as 0.9")
_STEP = Filter("step", "Step")
_REWORK = Filter("rework_usd", "A wrong answer, $")
_USUAL_LEVELS = {"min_accuracy": 0.9, "min_agreement": 0.9, "max_loss": 0.02}
_MOST_CURVES = 8
_TUNINGS = Tunings()


def show(visit: Visit) -> list[Block]:
    if (question := _question(visit)) is None:
        return [Empty("No policy is in force", "Run `tierline policy apply`.")]
    tuned, is_awaited = _TUNINGS.ask(question)
    if tuned is None:
        return [Part("engineering/working.html")]
    command = shlex.join(["tierline", "policy", "tune", *tuned.flags])
    source = Part(
        "engineering/tuned.html", {"tuned": tuned, "command": command, "is_awaited": is_awaited}
    )
    if (result := tuned.result) is None:
        return [Empty("There is no curve", sentence(tuned.problem or "")), source]
    if not result["steps"]:
        return [Empty("Too little evidence for a curve", result["message"]), source]
    steps = sorted(result["steps"], key=lambda step: -step["steps"])
    notes = [note.replace("--rework-usd", "a wrong answer a price") for note in result["notes"]]
    if len(steps) > _MOST_CURVES:
        notes.append(f"These are the {_MOST_CURVES} busiest steps; name another in the filter.")
    is_met = result["verdict"] in ("changed", "already_best")
    blocks: list[Block] = [source, Notes([result["message"]], "good" if is_met else "warning")]
    for number, step in enumerate(steps[:_MOST_CURVES], start=1):
        blocks += _curve(number, step)
    if result["diff"]:
        about = "Nothing is applied. Add `-o FILE` to the command above to get it as a file."
        context = {"title": "The cheapest policy found", "about": about, "lines": result["diff"]}
        blocks.append(Part("engineering/diff.html", context))
    return [*blocks, Notes(notes)]


def work_out_again(visit: Visit) -> str:
    if question := _question(visit):
        _TUNINGS.forget(question)
    return "The curve was asked for afresh."


def _question(visit: Visit) -> Question | None:
    selection, measure = visit.selection(), visit.chosen(_MEASURE)
    if (version := current_version(visit.database)) is None:
        return None
    rules = load_policy(visit.database, version).rules
    own: dict[str, float] = {
        r.floor.measure: abs(r.floor.level) for r in reversed(rules) if r.floor
    }
    levels = _USUAL_LEVELS | own
    tried = [measure] if measure in MEASURES else [*reversed(own), "min_accuracy", "min_agreement"]
    floors = tuple((name, _level(visit) or levels[name]) for name in dict.fromkeys(tried))
    given = {"since": selection.since, "until": selection.until, **selection.only}
    given |= {each.name: visit.query.get(each.name) for each in (_STEP, _REWORK)}
    _check_rework(visit)
    flags = tuple(f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value)
    return Question(visit.project.path, version, floors, flags)


def _level(visit: Visit) -> float | None:
    if (written := visit.query.get(_LEVEL.name)) is None:
        return None
    try:
        level = float(written[:-1]) / 100 if written.endswith("%") else float(written)
    except ValueError:
        level = math.nan
    if not 0 < level < 1:
        raise InvalidRequest(f"'{written}' is not a level between 0 and 1; write 90% as 0.9")
    return level


def _check_rework(visit: Visit) -> None:
    written = visit.query.get(_REWORK.name, "0")
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,12})?", written):
        raise InvalidRequest(f"'{written}' is not an amount; write one such as 2.50")


def _curve(number: int, step: Row) -> list[Block]:
    points = [_point(point) for point in step["curve"]]
    measure = MEASURE_NAMES[step["measure"]]
    has_outcomes = all(point["cost_per_resolved_usd"] is not None for point in points)
    cost = "cost_per_resolved_usd" if has_outcomes else "calls_usd_per_step"
    columns = (
        Column(
            "remark", "Choice", tone=lambda row: "info" if row["is_todays"] else "good", blank=""
        ),
        "route",
        Column("threshold", form="number"),
        Column("cheap_share", "On the first tier"),
        Column("quality", measure.capitalize(), "percent"),
        Column("meets_floor", "Meets the floor"),
        Column("step_p95_ms", "Step p95"),
        Column("calls_usd_per_step", "Cost of a step's calls", "usd"),
        Column("cost_per_resolved_usd", "Cost per resolved task"),
    )
    about = f"Rule {step['rule']}, on {step['steps']:,} steps; the other half is held out."
    if any(point["is_todays"] and point["has_floor"] for point in points):
        about += (
            " Today's rule has a floor, and is drawn at the cheapest threshold that meets it. "
            "A real floor costs more: it needs a margin, and pays both tiers until it is certified."
        )
    if any(point["unknown_share"] for point in points):
        about += " Where history lacks an answer, it counts as wrong."
    if step["measure"] == "min_agreement":
        about += " Agreement with the strong tier is not accuracy."
    marked = sorted((p for p in points if p["remark"]), key=lambda point: not point["is_todays"])
    title = f"{step['workflow']} / {step['step']}"
    on_choice = ""
    if held_out := step["held_out_quality"]:
        low, high = held_out["interval"]
        on_choice = (
            f"On the held-out half, the choice's {measure} is {held_out['value']:.1%} "
            f"({low:.1%} to {high:.1%})."
        )
    return [
        Chart(
            Table(f"curve-{number}", title, points, columns, about=about, most_rows=200),
            cost,
            ("quality",),
            split="route",
            marks=[(point["remark"], point[cost], point["quality"]) for point in marked],
        ),
        Table(f"choice-{number}", f"{title}: today and cheapest", marked, columns, about=on_choice),
    ]


def _point(point: Row) -> dict[str, Any]:
    remarks = {"today's policy": point["is_todays"], "cheapest found": point["is_chosen"]}
    money = {key: value and Decimal(value) for key, value in point.items() if "_usd" in key}
    return {
        **point,
        **money,
        "route": ", then ".join(point["route"]),
        "remark": ", ".join(name for name, holds in remarks.items() if holds).capitalize() or None,
    }


PAGE = Page(
    "/curve",
    "Cost and quality",
    Right.READ_POLICIES,
    show,
    about="What each route and threshold would have cost on stored tasks. No model is called.",
    filters=(*DAYS, *GROUPS[:3], _STEP, _MEASURE, _LEVEL, _REWORK),
    actions={"again": Action(Right.READ_POLICIES, work_out_again)},
    is_live=True,
)
