"""The planning pages."""

from tierline.dashboard.page import Page

PAGES: list[Page] = []
