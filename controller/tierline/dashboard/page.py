"""How a page is declared, and what it is told of a request."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from inspect import getdoc
from typing import Any
from urllib.parse import urlencode

from tierline.auth.rights import Caller, Right
from tierline.base.errors import InvalidRequest
from tierline.dashboard.blocks import Block
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.project.project import Project
from tierline.reports.selection import GROUP, Selection


@dataclass(frozen=True)
class Filter:
    """A field of a page's filter bar, kept in the URL under its name."""

    name: str
    label: str
    choices: Sequence[str] = ()
    """The first is the default, and "" stands for all. With none, any text will do."""
    kind: str = "text"


DAYS = (Filter("since", "From", kind="date"), Filter("until", "To", kind="date"))
GROUPS = tuple(Filter(name, name.replace("_", " ").capitalize()) for name in GROUP)
PER = Filter("per", "By", ("day", "week", "month"))


@dataclass(frozen=True)
class Visit:
    caller: Caller
    project: Project
    database: Database
    broker: Broker
    page: "Page"
    path: str
    path_params: Mapping[str, str]
    query: Mapping[str, str]
    """Without blank values."""
    form: Mapping[str, str] = field(default_factory=dict)
    """What was posted. A page that is shown again after an error refills its fields from it."""

    @property
    def tenant(self) -> str | None:
        """The key's, or else the filter's."""
        return self.caller.tenant_for(self.query.get("tenant"))

    @property
    def is_filtered(self) -> bool:
        return any(own.name in self.query for own in self.page.filters if own is not PER)

    def chosen(self, wanted: Filter) -> str:
        value = self.query.get(wanted.name, next(iter(wanted.choices), ""))
        if wanted.choices and value not in wanted.choices:
            known = ", ".join(filter(None, wanted.choices))
            raise InvalidRequest(f"`{wanted.name}` cannot be '{value}'; use one of: {known}")
        return value

    def selection(self, *by: str) -> Selection:
        """From the page's own filters, and always within the key's tenant."""
        own = {each.name for each in self.page.filters}
        only = {name: self.query[name] for name in GROUP if name in own and name in self.query}
        since, until = (self._day(name) if name in own else None for name in ("since", "until"))
        if since and until and since > until:
            raise InvalidRequest(f"{since} is after {until}; swap the two dates")
        tenant = self.caller.tenant_for(only.get("tenant"))
        return Selection(by, since, until, only | ({"tenant": tenant} if tenant else {}))

    def one_page_of(
        self, count: int, size: int, before: str, after: str
    ) -> tuple[slice, dict[str, str]]:
        """The part of a list that is asked for, or else its last, and links to those beside it."""
        pages = max(math.ceil(count / size), 1)
        asked = self.query.get("page", "1")
        if not (asked.isdecimal() and len(asked) < 9 and int(asked)):
            raise InvalidRequest(f"'{asked:.20}' is not a page; give a number from 1 to {pages}")
        number = min(int(asked), pages)
        beside = {before: number - 1, after: number + 1}
        links = {text: self.url(page=n) for text, n in beside.items() if 1 <= n <= pages}
        return slice((number - 1) * size, min(number * size, count)), links

    def url(self, path: str | None = None, /, **changes: Any) -> str:
        """This page or another, with this query and those changes. None drops a name."""
        query = {name: value for name, value in {**self.query, **changes}.items() if value}
        return (path or self.path) + (f"?{urlencode(query)}" if query else "")

    def url_of(self, other: "Page") -> str:
        """With the filters that the two pages share."""
        shared = {each.name for each in other.filters if each in self.page.filters}
        return self.url(other.path, **{name: None for name in self.query if name not in shared})

    def _day(self, name: str) -> date | None:
        if name not in self.query:
            return None
        try:
            day = date.fromisoformat(self.query[name])
        except ValueError:
            day = date.min
        if not 1970 <= day.year < 3000:
            raise InvalidRequest(f"'{self.query[name]}' is not a day; write it as YYYY-MM-DD")
        return day


Do = Callable[[Visit], str]
Show = Callable[[Visit], Sequence[Block]]


@dataclass(frozen=True)
class Action:
    needs: Right
    do: Do
    """Gives a sentence to show. Its TierlineError is shown over the page."""


@dataclass(frozen=True)
class Page:
    path: str
    title: str
    needs: Right
    show: Show
    about: str
    filters: Sequence[Filter]
    is_live: bool
    """The browser reads it again every few seconds."""
    actions: dict[str, Action] = field(default_factory=dict)

    @property
    def under(self) -> str:
        """The path of the page that it belongs to. Only those with none are in the menu."""
        return self.path.rpartition("/")[0]

    def action(self, name: str, needs: Right) -> Callable[[Do], Action]:
        """Declares a form, which posts to this page with the name in its field `action`."""
        return lambda do: self.actions.setdefault(name, Action(needs, do))


def page(
    path: str, title: str, needs: Right, filters: Sequence[Filter] = (), *, is_live: bool = False
) -> Callable[[Show], Page]:
    """Declares a page. Users see the function's docstring under the title, as a command's help."""
    return lambda show: Page(path, title, needs, show, getdoc(show) or "", filters, is_live)
