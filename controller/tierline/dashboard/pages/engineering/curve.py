"""Each step's cost-quality curve, with today's policy on it."""

import re
import shlex

from tierline.auth.rights import Right
from tierline.base.errors import InvalidRequest
from tierline.dashboard.blocks import Block, Chart, Empty, Notes, Part
from tierline.dashboard.page import DAYS, GROUPS, Filter, Visit, page
from tierline.dashboard.pages.engineering.tunings import Question, Tunings
from tierline.dashboard.words import sentence
from tierline.project.policies import current_version, load_policy
from tierline.reports.columns import Row, Table
from tierline.reports.figures import read_share
from tierline.tuning.curves import curve_table, describe_choice
from tierline_policies.routing.quality import MEASURES

_MEASURE = Filter("measure", "Floor", ("automatic", *MEASURES))
_LEVEL = Filter("level", "Level, as 0.9")
_STEP = Filter("step", "Step")
_REWORK = Filter("rework_usd", "A wrong answer, $")
_USUAL_LEVELS = {"min_accuracy": 0.9, "min_agreement": 0.9, "max_loss": 0.02}
_AMOUNT = re.compile(r"[0-9]{1,9}(\.[0-9]{1,12})?")
_MOST_CURVES = 8
_TUNINGS = Tunings()
_FILTERS = (*DAYS, *GROUPS[:3], _STEP, _MEASURE, _LEVEL, _REWORK)


@page("/curve", "Cost and quality", Right.READ_POLICIES, _FILTERS, is_live=True)
def show(visit: Visit) -> list[Block]:
    """What each route and threshold would have cost on stored tasks. No model is called."""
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


@show.action("again", Right.READ_POLICIES)
def _work_out_again(visit: Visit) -> str:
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
    if not _AMOUNT.fullmatch(written := visit.query.get(_REWORK.name, "0")):
        raise InvalidRequest(f"'{written}' is not an amount; write one such as 2.50")
    flags = tuple(f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value)
    return Question(visit.project.path, version, floors, flags)


def _level(visit: Visit) -> float | None:
    if (written := visit.query.get(_LEVEL.name)) is None:
        return None
    if not 0 < (level := read_share(written)) < 1:
        raise InvalidRequest(f"'{written}' is not a level between 0 and 1; write 90% as 0.9")
    return level


def _curve(number: int, step: Row) -> list[Block]:
    table = curve_table(f"curve-{number}", step)
    has_outcomes = all(point["cost_per_resolved_usd"] is not None for point in table.rows)
    cost = "cost_per_resolved_usd" if has_outcomes else "calls_usd_per_step"
    marked = sorted((p for p in table.rows if p["remark"]), key=lambda p: not p["is_todays"])
    marks = [(point["remark"], point[cost], point["quality"]) for point in marked]
    title = f"{table.title}: today and cheapest"
    return [
        Chart(**vars(table), x=cost, y=["quality"], split="route", marks=marks),
        Table(f"choice-{number}", title, marked, table.columns, about=describe_choice(step)),
    ]
