"""What a workbook calls its sheets and columns."""

SHEETS = {
    "cost": ("Unit costs", "Cost per resolved task, by the day on which each task was submitted."),
    "spend": ("Spend", "Where the money went, and how much of it bought nothing."),
    "rework": ("Rework", "Rework, charged to the step and tier that caused it."),
    "savings": ("Savings (estimate)", "Cost against what the baseline tier would have cost."),
    "margin": ("Margin", "What tasks earned, less their whole cost."),
    "chargeback": ("Chargeback", "Every charge, by the month in which it was posted."),
    "budgets": ("Budgets", "Each cap against actual spend. An empty scope means all."),
    "utilisation": ("Utilisation", "Own hardware's hours and bill, busy and idle."),
    "closed": ("Closed months", "Unit costs as they stood when each month was closed."),
    "charges": ("Charges", "The ledger, one row a charge. An empty cost is unpriced, not free."),
}
_COLUMNS = {
    "cost_per_resolved": "Cost per resolved task",
    "loaded_cost_per_resolved": "Loaded cost per resolved task",
    "cost_per_resolved_low": "Cost per resolved, 95% low",
    "cost_per_resolved_high": "Cost per resolved, 95% high",
    "rework_rate_low": "Rework rate, 95% low",
    "rework_rate_high": "Rework rate, 95% high",
    "cost_per_accepted": "Cost per accepted answer",
    "rejected_cost": "Spent on rejected answers",
    "failed_cost": "Spent on failed tasks",
    "late_cost": "From earlier months",
    "posted_cost": "Chargeback: all that was posted",
    "reached": "Cap reached",
    "adjustment": "Differences from bills",
    "eval_cost": "Evals",
    "over_hold_charges": "Charges above their hold",
    "idle_pending": "Idle time still to post",
    "used_share": "Budget used",
    "forecast": "Month-end forecast",
    "week": "Week from",
}


def label(column: str, currency: str | None = None) -> str:
    stem, _, last = column.rpartition("_")
    if stem and last.upper() in ("USD", currency):
        return f"{label(stem)} ({last.upper()})"
    if last == "id":
        return f"{label(stem)} ID"
    return _COLUMNS.get(column) or column.replace("_", " ").capitalize()
