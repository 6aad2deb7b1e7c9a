"""Checks a request's key and size before anything parses its body."""

import json
import logging

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tierline.api.bodies import Bodies, replaying
from tierline.api.otlp import MAX_TRACES_BYTES, TRACES_PATH
from tierline.api.responses import refusal_for
from tierline.api.rights import OPEN_PATHS
from tierline.auth.keys import FIRST_ADMIN, Keyring, digest_of
from tierline.auth.rights import Caller
from tierline.base.errors import Overloaded, Unavailable
from tierline.base.limits import MAX_BODY_BYTES, shape_problem

log = logging.getLogger(__name__)

METRICS_PATH = "/metrics"
_MOST_HELD_BYTES = 256 * 2**20
# Checking a larger one would hold up the event loop.
_CHECKED_IN_PLACE_BYTES = 64 * 2**10
_NO_KEY = (
    "the key is missing; send `Authorization: Bearer KEY`, with one from `tierline key create`"
)
_WRONG_KEY = "the key is wrong or revoked; check TIERLINE_KEY, or run `tierline key create`"
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


class RequestGuard:
    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app = app
        self._keyring = keyring
        self._scrapers: dict[bytes, Caller] = {}
        self._bodies = Bodies(_MOST_HELD_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        try:
            await self._identify(scope)
            await self._pass_on(scope, receive, send)
        except (Overloaded, HTTPException) as error:
            await refusal_for(scope, error)(scope, receive, send)

    async def _identify(self, scope: Scope) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not key.strip():
            raise HTTPException(401, _NO_KEY, _CHALLENGE)
        digest = digest_of(key.encode("latin-1").decode(errors="replace"))
        caller = await self._holder_of(digest, is_scrape=scope["path"] == METRICS_PATH)
        if caller is None:
            raise HTTPException(401, _WRONG_KEY, _CHALLENGE)
        scope["state"] = {**scope.get("state", {}), "caller": caller, "key_digest": digest}

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        # OTLP has types, limits and errors of its own.
        if scope["path"] == TRACES_PATH:
            reading = self._bodies.reading(scope, receive, MAX_TRACES_BYTES, "send smaller batches")
            async with reading as body:
                return await self._app(scope, replaying(body, receive), send)
        headers = MutableHeaders(scope=scope)
        if headers.get("content-encoding", "").strip().lower() not in ("", "identity"):
            raise HTTPException(415, f"only {TRACES_PATH} takes a compressed body; send plain JSON")
        # Every body is JSON, and `curl -d` labels it as a form.
        headers["content-type"] = "application/json"
        reading = self._bodies.reading(scope, receive, MAX_BODY_BYTES, "send a reference to it")
        async with reading as body:
            if len(body) <= _CHECKED_IN_PLACE_BYTES:
                _check_shape(body)
            else:
                await run_in_threadpool(_check_shape, body)
            await self._app(scope, replaying(body, receive), send)

    async def _holder_of(self, digest: bytes, *, is_scrape: bool) -> Caller | None:
        if self._keyring.is_first_admins(digest):
            return FIRST_ADMIN
        try:
            caller = await run_in_threadpool(self._keyring.holder_of, digest)
        except Unavailable as error:
            # It is the scrape that tells Prometheus that Postgres is away.
            if is_scrape and digest in self._scrapers:
                return self._scrapers[digest]
            # Its message has the database's address, and this may be anybody.
            log.warning("%s", error)
            why = "cannot check the key, since Postgres is away; try again"
            raise HTTPException(503, why) from None
        if caller is None:
            self._scrapers.pop(digest, None)
        elif is_scrape:
            self._scrapers[digest] = caller
        return caller


def _check_shape(body: bytes) -> None:
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
    except UnicodeDecodeError as error:
        why = f"the body is not UTF-8 text (at byte {error.start}); send JSON in UTF-8"
        raise HTTPException(422, why) from None
    if problem := shape_problem(text):
        raise HTTPException(422, f"the body {problem}")
