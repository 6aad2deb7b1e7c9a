"""The planning pages."""

from tierline.dashboard.pages.planning import capacity

PAGES = [capacity.PAGE]
