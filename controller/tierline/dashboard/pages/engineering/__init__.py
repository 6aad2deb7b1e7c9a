"""The engineering pages."""

from tierline.dashboard.page import Page
from tierline.dashboard.pages.engineering import curve, floors, latency, policies, routing, versions

PAGES: list[Page] = [
    routing.PAGE,
    latency.PAGE,
    floors.PAGE,
    curve.PAGE,
    policies.PAGE,
    versions.CONFIRM,
    versions.VERSION,
]
