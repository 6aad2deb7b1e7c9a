"""The finance pages."""

from tierline.dashboard.pages.finance import (
    budgets,
    chargeback,
    cost,
    margin,
    review,
    rework,
    spend,
)

PAGES = [each.PAGE for each in (cost, spend, rework, margin, budgets, chargeback, review)]
