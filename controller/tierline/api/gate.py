"""Checks a request's key and size before anything parses its body."""

import logging

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tierline.access import Caller
from tierline.api.otlp import TRACES_PATH
from tierline.api.responses import refuse
from tierline.api.rights import OPEN_PATHS
from tierline.errors import Unavailable
from tierline.store.keys import FIRST_ADMIN, Keyring, digest_of

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * 2**20
METRICS_PATH = "/metrics"
_NO_KEY = (
    "the key is missing; send `Authorization: Bearer KEY`, with one from `tierline key create`"
)
_WRONG_KEY = "the key is wrong or revoked; check TIERLINE_KEY, or run `tierline key create`"


class Gate:
    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app = app
        self._keyring = keyring
        self._scrapers: dict[bytes, Caller] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not key.strip():
            return await refuse(scope, 401, _NO_KEY)(scope, receive, send)
        digest = digest_of(key.encode("latin-1").decode(errors="replace"))
        try:
            caller = await self._holder_of(digest, is_scrape=scope["path"] == METRICS_PATH)
        except Unavailable as error:
            # Its message has the database's address, and this may be anybody.
            log.warning("%s", error)
            why = "cannot check the key, since Postgres is away; try again"
            return await refuse(scope, 503, why)(scope, receive, send)
        if caller is None:
            return await refuse(scope, 401, _WRONG_KEY)(scope, receive, send)
        scope["state"] = {**scope.get("state", {}), "caller": caller, "key_digest": digest}
        # OTLP has types, a limit and errors of its own.
        if scope["path"] == TRACES_PATH:
            return await self._app(scope, receive, send)
        # Every body is JSON, and `curl -d` labels it as a form.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        return await self._app(scope, _within_limit(receive), send)

    async def _holder_of(self, digest: bytes, *, is_scrape: bool) -> Caller | None:
        if self._keyring.is_first_admins(digest):
            return FIRST_ADMIN
        try:
            caller = await run_in_threadpool(self._keyring.holder_of, digest)
        except Unavailable:
            # It is the scrape that tells Prometheus that Postgres is away.
            if is_scrape and digest in self._scrapers:
                return self._scrapers[digest]
            raise
        if caller is None:
            self._scrapers.pop(digest, None)
        elif is_scrape:
            self._scrapers[digest] = caller
        return caller


def _within_limit(receive: Receive) -> Receive:
    received_bytes = 0

    async def receive_within_limit() -> Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > MAX_BODY_BYTES:
            raise HTTPException(
                413, f"the body is over {MAX_BODY_BYTES >> 20} MiB; send a reference to it"
            )
        return message

    return receive_within_limit
