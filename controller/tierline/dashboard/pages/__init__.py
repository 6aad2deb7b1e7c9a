"""The pages, in the menu's order. A key's home page is the first that is open to it."""

from tierline.dashboard.pages import plan
from tierline.dashboard.pages.engineering import curve, floors, latency, policies, routing, versions
from tierline.dashboard.pages.finance import (
    budgets,
    chargeback,
    cost,
    margin,
    review,
    rework,
    spend,
)
from tierline.dashboard.pages.product import inbox, labels, task, tasks

SECTIONS = {
    "Finance": [each.PAGE for each in (cost, spend, rework, margin, budgets, chargeback, review)],
    "Product": [tasks.PAGE, task.PAGE, inbox.PAGE, inbox.QUESTION, labels.PAGE, labels.FLOOR],
    "Engineering": [
        *(each.PAGE for each in (routing, latency, floors, curve, policies)),
        *(versions.CONFIRM, versions.VERSION),
    ],
    "Planning": [plan.PAGE],
}
