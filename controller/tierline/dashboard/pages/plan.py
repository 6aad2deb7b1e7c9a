"""CPU, GPU or API? The form's fields are the flags of `tierline plan`, so a plan is a URL."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace

from tierline.auth.rights import Right
from tierline.base.errors import InvalidRequest
from tierline.dashboard.blocks import Block, Empty, Notes, Part, Tiles, badge
from tierline.dashboard.page import Visit, page
from tierline.dashboard.words import sentence
from tierline.planning.build import build_plan
from tierline.planning.inputs import DEFAULT_DAYS, GROUPS, read_inputs
from tierline.planning.tables import plan_tables, value_text
from tierline.reports.columns import Column, Row, Table, Tone


@page("/plan", "Capacity plan", Right.PLAN)
def show(visit: Visit) -> list[Block]:
    """CPU, GPU or API? Estimates for each step, the same as `tierline plan` gives."""
    try:
        given = read_inputs(visit.query)
        with visit.database.snapshot() if given.is_stored else nullcontext() as database:
            plan = build_plan(given, visit.project.config, database)
    except InvalidRequest as error:
        # Raised, it would take the form away with the rest of the page.
        return [_form({}, problem=sentence(str(error)), is_open=True)]
    if not plan["steps"]:
        next_step = "Run some tasks, or describe the traffic below, starting with calls a month."
        return [Empty("No model steps to plan from yet", next_step), _form({}, is_open=True)]
    *tables, inputs = map(_with_badges, plan_tables(plan))
    return [
        Part("planning/verdict.html", {"verdict": plan["verdict"]}),
        _tiles(plan),
        Notes(plan["warnings"], "warning"),
        _form(_placeholders(plan["assumptions"])),
        *tables,
        Part("planning/origins.html", {"table": inputs}),
    ]


def _form(placeholders: Mapping[str, str], problem: str = "", is_open: bool = False) -> Part:
    context = {"placeholders": placeholders, "problem": problem, "is_open": is_open}
    return Part("planning/form.html", context | {"groups": GROUPS})


def _placeholders(assumptions: list[Row]) -> dict[str, str]:
    """What is used for each empty field."""
    texts: dict[str, str] = {"days": str(DEFAULT_DAYS), "step": "All"}
    for row in assumptions:
        value = row["value"]
        text = "Unknown" if value is None else f"{value_text(value)} ({row['source']})"
        texts[row["input"]] = text if texts.get(row["input"], text) == text else "Varies"
    return texts


def _tiles(plan: Row) -> Tiles:
    total, grown = plan["total"], plan["fivefold"]["total"]
    unfit = sum(step["option"] is None for step in plan["fivefold"]["steps"])
    growth = f"But no option fits {unfit} of the steps" if unfit else "A month, planned anew"
    figures = total | (plan["traffic"] or {}) | {"fivefold_usd": grown["monthly_usd"]}
    abouts = {
        Column("monthly_usd", "This plan"): "A month, with people",
        Column("api_monthly_usd", "All on the API"): "A month",
        Column("charged_monthly_usd", "As routed so far"): "A month, before idle time and people",
        Column("fivefold_usd", "At 5 times the tokens"): growth,
    }
    if total["purchase_usd"]:
        abouts[Column("purchase_usd", "To buy")] = f"Payback: {total['payback']}"
    return Tiles(figures, {each: about for each, about in abouts.items() if each.key in figures})


def _answer_tone(row: Row) -> Tone:
    return "bad" if row["option"] is None else "info" if row["option"] == row["today"] else "good"


def _with_badges(table: Table) -> Table:
    badges = {key: badge(key) for key in ("source", "status")}
    badges["answer"] = Column("answer", tone=_answer_tone)
    columns = [badges.get(column.key, column) for column in table.filled_columns]
    return replace(table, columns=columns, most_rows=2000)
