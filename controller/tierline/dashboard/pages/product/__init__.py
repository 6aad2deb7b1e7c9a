"""The product pages."""

from tierline.dashboard.page import Page

PAGES: list[Page] = []
