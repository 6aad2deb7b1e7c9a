"""The finance pages."""

from tierline.dashboard.pages.finance import cost

PAGES = [cost.PAGE]
