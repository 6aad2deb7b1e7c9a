"""A step's cost-quality curve, as the terminal and the page both lay it out."""

from decimal import Decimal

from tierline.reports.columns import Column, Row, Table
from tierline.reports.figures import percent, usd
from tierline_policies.replay.notes import MEASURE_NAMES


def curve_table(table_id: str, step: Row) -> Table:
    """`step` is from the JSON of `tierline policy tune`."""
    points, measure = list(map(_point, step["curve"])), MEASURE_NAMES[step["measure"]]
    about = (
        f"Rule {step['rule']}, on {step['steps']:,} steps; the other half is held out. "
        f"A wrong answer costs {usd(step['rework_usd_per_wrong_answer'])} in rework."
    )
    if any(point["is_todays"] and point["has_floor"] for point in points):
        about += (
            " Today's rule has a floor, and is shown at the cheapest threshold that meets it. "
            "A real floor costs more: it needs a margin, and pays both tiers until it is certified."
        )
    if any(point["unknown_share"] for point in points):
        about += " ? is a worst case: where history lacks an answer, it counts as wrong."
    if step["measure"] == "min_agreement":
        about += " Agreement with the strong tier is not accuracy."
    columns = (
        Column("remark", "Choice", tone=lambda p: "info" if p["is_todays"] else "good", blank=""),
        *("route", Column("threshold", form="text"), "cheap_share"),
        Column("quality", measure.capitalize(), text=_quality),
        *("meets_floor", "step_p95_ms", Column("calls_usd_per_step", "Calls", "usd")),
        Column("cost_per_resolved_usd", bar=True),
    )
    title = f"{step['workflow']} / {step['step']}"
    return Table(table_id, title, points, columns, about=about, most_rows=200)


def describe_choice(step: Row) -> str:
    if not (held_out := step["held_out_quality"]):
        return ""
    value, low, high = map(percent, (held_out["value"], *held_out["interval"]))
    measure = MEASURE_NAMES[step["measure"]]
    return f"On the held-out half, the choice's {measure} is {value} ({low} to {high})."


def _quality(point: Row) -> str:
    return percent(point["quality"]) + "?" * bool(point["unknown_share"])


def _point(point: Row) -> Row:
    remarks = {"today's policy": point["is_todays"], "cheapest found": point["is_chosen"]}
    money = {key: value and Decimal(value) for key, value in point.items() if "_usd" in key}
    return {
        **point,
        **money,
        "route": ", then ".join(point["route"]),
        "remark": ", ".join(name for name, holds in remarks.items() if holds).capitalize() or None,
    }
