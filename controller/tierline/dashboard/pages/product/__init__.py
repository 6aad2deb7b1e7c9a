"""The product pages."""

from tierline.dashboard.page import Page
from tierline.dashboard.pages.product import inbox, labels, task, tasks

PAGES: list[Page] = [tasks.PAGE, task.PAGE, inbox.PAGE, inbox.QUESTION, labels.PAGE, labels.FLOOR]
