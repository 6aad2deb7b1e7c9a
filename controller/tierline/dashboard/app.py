"""The dashboard's routes: who is asking, whether they may, and then the page or its form."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import parse_qsl, quote, unquote

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from tierline.auth.change_log import acting_as
from tierline.auth.keys import Keyring, digest_of, end_session, use_link
from tierline.base.errors import (
    STATUS_OF,
    Forbidden,
    InvalidRequest,
    NotFound,
    TierlineError,
    Unavailable,
)
from tierline.base.text import storable
from tierline.dashboard.assets import serve_asset
from tierline.dashboard.blocks import Block, Chart, tables_in
from tierline.dashboard.page import Page, Visit
from tierline.dashboard.pages import SECTIONS
from tierline.dashboard.rendering import Renderer, csv_download
from tierline.dashboard.sessions import (
    Session,
    Sessions,
    cookie_name,
    local_path,
    refuse_other_sites,
    set_cookie,
)
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.project.project import Project
from tierline.reports.names import names_in_use

log = logging.getLogger(__name__)

Fields = dict[str, str]

_API_FOLDERS = ("v1", "healthz", "metrics", "openapi.json")
_MOST_FORM_BYTES = 4 * 2**20
_MOST_FIELDS = 1000
_PAGES = [page for pages in SECTIONS.values() for page in pages]


class Dashboard:
    """Middleware that answers every path but the API's."""

    def __init__(
        self, app: ASGIApp, project: Project, database: Database, broker: Broker, keyring: Keyring
    ) -> None:
        self._api = app
        self._visit = partial(Visit, project=project, database=database, broker=broker)
        self._database = database
        self._sessions = Sessions(database, keyring)
        self._html = Renderer(project.config.timezone, SECTIONS).html
        self._router = Router(
            [
                Route("/static/{name}", serve_asset),
                self._route("/sign-in", self._sign_in),
                self._route("/sign-out", self._sign_out),
                *(self._route(page.path, partial(self._open, page)) for page in _PAGES),
                self._route("/{other:path}", self._elsewhere),
            ]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._api if is_for_the_api(scope) else self._router)(scope, receive, send)

    def _route(
        self, path: str, answer: Callable[[Request, Session | None, Fields], Response]
    ) -> Route:
        def respond(request: Request, body: bytes) -> Response:
            session = None
            try:
                session = self._sessions.of(request)
                return answer(request, session, _read_form(request, body))
            except TierlineError as error:
                status, problem = _status_of(error), str(error)
                if session is None and isinstance(error, Unavailable):
                    # Its message has the database's address, and this may be anybody.
                    log.warning("%s", error)
                    problem = "cannot check the key, since Postgres is away; try again"
            except Exception:
                log.exception("the dashboard failed on %r", request.scope["path"])
                status, problem = 500, "Tierline failed on this page; see the API's log"
            return self._html("problem.html", status, session=session, problem=problem)

        async def endpoint(request: Request) -> Response:
            body = bytearray()
            try:
                async for piece in request.stream():
                    if len(body := body + piece) > _MOST_FORM_BYTES:
                        break
            except ClientDisconnect:
                return Response(status_code=400)
            return await run_in_threadpool(respond, request, bytes(body))

        return Route(path, endpoint, methods=["GET", "POST"])

    def _sign_in(self, request: Request, session: Session | None, form: Fields) -> Response:
        onward = RedirectResponse(local_path(form.get("next", "/")), 303)
        if request.method == "POST":
            if self._sessions.start(request, onward, digest_of(form.get("key", ""))):
                return onward
            return self._ask_for_key(form.get("next", "/"), "that key is wrong or revoked")
        link = request.query_params.get("link") if request.method == "GET" else None
        if link and self._sessions.start(request, onward, use_link(self._database, link)):
            return onward
        used = "that link was used or has expired; `tierline dashboard` prints another"
        return onward if session else self._ask_for_key("/", link and used)

    def _ask_for_key(self, onward: str, problem: str | None = None) -> Response:
        response = self._html("sign_in.html", 401, session=None, next=onward, problem=problem)
        response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _sign_out(self, request: Request, session: Session | None, form: Fields) -> Response:
        response = RedirectResponse("/", 303)
        if session and request.method == "POST":
            session.check_form(form.get("token", ""))
            end_session(self._database, session.secret)
            set_cookie(request, response, "session", "", 0)
        return response

    def _elsewhere(self, request: Request, session: Session | None, form: Fields) -> Response:
        if session is None:
            return self._ask_for_key("/")
        if request.path_params["other"]:
            raise NotFound("there is no such page; choose one from the menu")
        first = next(page for page in _PAGES if session.caller.may(page.needs) and not page.under)
        return self._open(first, request, session, form)

    def _open(
        self, page: Page, request: Request, session: Session | None, form: Fields
    ) -> Response:
        path = page.path if request.scope["path"] == "/" else quote(request.scope["path"])
        if session is None:
            query = request.scope["query_string"].decode("latin-1")
            return self._ask_for_key(f"{path}?{query}".rstrip("?"))
        session.caller.require(page.needs)
        asked = {name: storable(value).strip() for name, value in request.query_params.items()}
        visit = self._visit(
            caller=session.caller,
            page=page,
            path=path,
            path_params={name: storable(value) for name, value in request.path_params.items()},
            query={name: value for name, value in asked.items() if value and name != "download"},
        )
        if request.method == "POST":
            return self._act(request, session, replace(visit, form=form))
        if table_id := asked.get("download"):
            if table_id not in (tables := tables_in(page.show(visit))):
                raise NotFound(f"this page has no table '{table_id}'; use a table's own link")
            return csv_download(tables[table_id])
        news = unquote(request.cookies.get(cookie_name(request, "news"), ""))
        response = self._show(session, visit, news=news)
        if news:
            set_cookie(request, response, "news", "", 0)
        return response

    def _act(self, request: Request, session: Session, visit: Visit) -> Response:
        try:
            session.check_form(visit.form.get("token", ""))
            if (action := visit.page.actions.get(visit.form.get("action", ""))) is None:
                raise InvalidRequest("this page has no such form; reload it")
            session.caller.require(action.needs)
            with acting_as(self._database, session.caller) as database:
                news = action.do(replace(visit, database=database))
        except TierlineError as error:
            return self._show(session, visit, error)
        response = RedirectResponse(visit.url(), 303)
        set_cookie(request, response, "news", quote(storable(news[:300])), 30)
        return response

    def _show(
        self, session: Session, visit: Visit, error: TierlineError | None = None, news: str = ""
    ) -> Response:
        """A mistake in a filter leaves the filters there to be mended."""
        blocks: Sequence[Block] = ()
        try:
            blocks = visit.page.show(visit)
        except (InvalidRequest, Forbidden) as mistake:
            error = error or mistake
        return self._html(
            "page.html",
            _status_of(error) if error else 200,
            session=session,
            visit=visit,
            news=news,
            blocks=blocks,
            has_charts=any(isinstance(b, Chart) and b.rows for b in blocks),
            names=names_in_use(self._database, visit.caller.tenant) if visit.page.filters else {},
            problem=error and str(error),
        )


def is_for_the_api(scope: Scope) -> bool:
    return scope["type"] != "http" or [*scope["path"].split("/"), ""][1] in _API_FOLDERS


def _status_of(error: TierlineError) -> int:
    return STATUS_OF.get(type(error), 422)


def _read_form(request: Request, body: bytes) -> Fields:
    if request.method != "POST":
        return {}
    refuse_other_sites(request)
    too_large = InvalidRequest(
        f"the form is over {_MOST_FORM_BYTES >> 20} MiB or {_MOST_FIELDS} fields; use the API"
    )
    if len(body) > _MOST_FORM_BYTES:
        raise too_large
    try:
        fields = parse_qsl(body.decode(errors="replace"), True, max_num_fields=_MOST_FIELDS)
    except ValueError:
        raise too_large from None
    # A browser sends each line break as CRLF, which would make an untouched draft look edited.
    return {name: storable(value).replace("\r\n", "\n") for name, value in fields}
