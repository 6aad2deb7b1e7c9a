"""Shows floors a few at a time, since each takes time to work out and each tenant may have one."""

from tierline.dashboard.page import Visit
from tierline.learning.status import learners_with_floors

LEARNERS_A_PAGE = 8


def page_of_learners(visit: Visit, tenant: str | None) -> tuple[list[str], dict[str, str]]:
    """Their ids, and links to the pages beside this one."""
    ids = learners_with_floors(visit.database, tenant)
    pages = [ids[i : i + LEARNERS_A_PAGE] for i in range(0, len(ids), LEARNERS_A_PAGE)] or [[]]
    number = visit.page_number(len(pages))
    beside = {"Earlier floors": number - 1, "More floors": number + 1}
    links = {text: visit.url(page=n) for text, n in beside.items() if 1 <= n <= len(pages)}
    return pages[number - 1], links
