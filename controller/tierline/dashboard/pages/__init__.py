"""The pages, in the menu's order. A key's home page is the first that is open to it."""

from tierline.dashboard.pages import plan
from tierline.dashboard.pages.engineering import curve, floors, latency, policies, routing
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
    "Finance": [each.show for each in (cost, spend, rework, margin, budgets, chargeback, review)],
    "Product": [
        *(each.show for each in (tasks, task, inbox, labels)),
        *(inbox.show_question, labels.show_floor),
    ],
    "Engineering": [
        *(each.show for each in (routing, latency, floors, curve, policies)),
        *(policies.ask_to_confirm, policies.show_version),
    ],
    "Planning": [plan.show],
}
