"""CPU, GPU or API? The form's fields are the flags of `tierline plan`, so a plan is a URL."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from tierline.auth.rights import Right
from tierline.base.errors import InvalidRequest
from tierline.dashboard.blocks import (
    Block,
    Column,
    Empty,
    Notes,
    Part,
    Row,
    Table,
    Tile,
    Tiles,
    Tone,
)
from tierline.dashboard.cells import sentence
from tierline.dashboard.page import Page, Visit
from tierline.planning.build import build_plan
from tierline.planning.inputs import DEFAULT_DAYS, GROUPS, read_inputs
from tierline.planning.tables import Section, sections, value_text

_TONES: dict[str, Tone] = {
    "chosen": "good",
    "ruled out": "bad",
    "quality unknown": "warning",
    "given": "info",
    "measured": "good",
    "bench": "good",
    "example": "warning",
    "assumption": "warning",
}


def show(visit: Visit) -> list[Block]:
    try:
        given = read_inputs(visit.query)
        with visit.snapshot() if given.is_stored else nullcontext() as database:
            plan = build_plan(given, visit.project.config, database)
    except InvalidRequest as error:
        # Raised, it would take the form away with the rest of the page.
        return [_form({}, problem=sentence(str(error)), is_open=True)]
    if not plan["steps"]:
        next_step = "Run some tasks, or describe the traffic below, starting with calls a month."
        return [Empty("No model steps to plan from yet", next_step), _form({}, is_open=True)]
    *tables, inputs = map(_table, sections(plan))
    return [
        Part("planning/verdict.html", {"verdict": plan["verdict"]}),
        _tiles(plan),
        *([Notes(plan["warnings"], "warning")] if plan["warnings"] else []),
        _form(_placeholders(plan["assumptions"])),
        *tables,
        Part("planning/origins.html", {"table": inputs}, [inputs]),
    ]


def _form(placeholders: Mapping[str, str], problem: str = "", is_open: bool = False) -> Part:
    context = {"placeholders": placeholders, "problem": problem, "is_open": is_open}
    return Part("planning/form.html", context | {"groups": GROUPS})


def _placeholders(assumptions: list[dict[str, Any]]) -> dict[str, str]:
    """What stands in for each empty field."""
    texts: dict[str, str] = {"days": str(DEFAULT_DAYS), "step": "All"}
    for row in assumptions:
        value = row["value"]
        text = "Unknown" if value is None else f"{value_text(value)} ({row['source']})"
        texts[row["input"]] = text if texts.get(row["input"], text) == text else "Varies"
    return texts


def _tiles(plan: dict[str, Any]) -> Tiles:
    total, grown = plan["total"], plan["fivefold"]["total"]
    unfit = sum(step["option"] is None for step in plan["fivefold"]["steps"])
    growth = f"But no option fits {unfit} of the steps" if unfit else "A month, planned anew"
    tiles = [
        Tile(Column("monthly_usd", "This plan"), total["monthly_usd"], "A month, with people"),
        Tile(Column("api_monthly_usd", "All on the API"), total["api_monthly_usd"], "A month"),
        Tile(Column("fivefold_usd", "At 5 times the tokens"), grown["monthly_usd"], growth),
    ]
    if traffic := plan["traffic"]:
        charged = Column("charged_monthly_usd", "As routed so far")
        tiles.insert(2, Tile(charged, traffic[charged.key], "A month, before idle time and people"))
    if total["purchase_usd"]:
        payback = f"Payback: {total['payback']}"
        tiles.append(Tile(Column("purchase_usd", "To buy"), total["purchase_usd"], payback))
    return Tiles(tiles)


def _answer_tone(row: Row) -> Tone:
    return "bad" if row["option"] is None else "info" if row["option"] == row["today"] else "good"


def _word_tone(row: Row) -> Tone | None:
    return _TONES.get(row.get("source") or row["status"])


def _table(section: Section) -> Table:
    tones = {"answer": _answer_tone, "source": _word_tone, "status": _word_tone}
    columns = [
        Column(field.key, field.header, field.form, blank=field.blank, tone=tones.get(field.key))
        for field in section.fields
    ]
    rows = section.rows
    return Table(section.id, section.title, rows, columns, about=section.about, most_rows=2000)


PAGE = Page(
    "/plan",
    "Capacity plan",
    Right.PLAN,
    show,
    about="CPU, GPU or API? Estimates for each step, the same as `tierline plan` gives.",
)
