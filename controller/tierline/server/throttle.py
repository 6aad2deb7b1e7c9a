"""Limits the rate of requests, for the API and the dashboard alike, before any work is done."""

import time
from collections import OrderedDict
from collections.abc import Hashable

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tierline.api.bodies import Bodies, replaying
from tierline.api.responses import refusal_for
from tierline.api.rights import OPEN_PATHS
from tierline.auth.keys import digest_of
from tierline.base.errors import Overloaded
from tierline.base.limits import MAX_BODY_BYTES
from tierline.dashboard.app import is_for_the_api
from tierline.dashboard.sessions import cookie_name

BURST_S = 5
WRONG_KEYS_AT_ONCE = 1000
WRONG_KEYS_PER_S = 10
_MOST_REMEMBERED = 20_000
_MOST_HELD_FORM_BYTES = 64 * 2**20


class Buckets:
    """A token bucket for each name. Those used longest ago are forgotten first."""

    def __init__(self, per_s: float, burst: float) -> None:
        self._interval_s = 1 / per_s
        self._slack_s = (max(burst, 1) - 1) / per_s
        self._full_at_s: OrderedDict[Hashable, float] = OrderedDict()

    def __contains__(self, name: Hashable) -> bool:
        return name in self._full_at_s

    def wait_s(self, name: Hashable) -> float:
        """Until it has a token."""
        return max(self._full_at_s.get(name, 0) - self._slack_s - time.monotonic(), 0)

    def take(self, name: Hashable) -> None:
        full_at_s = max(self._full_at_s.pop(name, 0), time.monotonic())
        self._full_at_s[name] = full_at_s + self._interval_s
        if len(self._full_at_s) > _MOST_REMEMBERED:
            self._full_at_s.popitem(last=False)

    def forget(self, name: Hashable) -> None:
        self._full_at_s.pop(name, None)


class Throttle:
    """A key or session that has worked has its own rate. Others count against their address.

    So wrong keys from behind a shared proxy do not lock out those who are at work.
    """

    def __init__(self, app: ASGIApp, requests_per_s: float) -> None:
        self._app = app
        self._requests_per_s = requests_per_s
        self._holders = Buckets(requests_per_s, requests_per_s * BURST_S)
        self._strangers = Buckets(WRONG_KEYS_PER_S, WRONG_KEYS_AT_ONCE)
        # Apart from the API's, since anybody may send one.
        self._forms = Bodies(_MOST_HELD_FORM_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS or _is_asset(scope):
            return await self._app(scope, receive, send)
        holder, address = _holder_of(scope), (scope.get("client") or [None])[0]
        is_known = holder in self._holders

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                has_worked = message["status"] == 200 or "caller" in scope.get("state", {})
                if message["status"] == 401:
                    self._holders.forget(holder)
                    self._strangers.take(address)
                elif holder and has_worked and not is_known:
                    self._holders.take(holder)
            await send(message)

        try:
            self._admit(holder if is_known else None, address)
            if is_for_the_api(scope):
                return await self._app(scope, receive, send_and_note)
            # The dashboard has a lower limit, and says so on a page.
            async with self._forms.reading(scope, receive, MAX_BODY_BYTES, "use the API") as body:
                return await self._app(scope, replaying(body, receive), send_and_note)
        except (Overloaded, HTTPException) as error:
            await refusal_for(scope, error)(scope, receive, send)

    def _admit(self, holder: bytes | None, address: str | None) -> None:
        if holder is None:
            if wait_s := self._strangers.wait_s(address):
                why = "too many wrong keys came from this address; check the key, and try again"
                raise Overloaded(why, wait_s)
        elif wait_s := self._holders.wait_s(holder):
            raise Overloaded(
                f"this key is past {self._requests_per_s:g} requests a second; "
                "slow down, or raise `limits.requests_per_second`",
                wait_s,
            )
        else:
            self._holders.take(holder)


def _is_asset(scope: Scope) -> bool:
    folder, _, name = scope["path"].rpartition("/")
    # Any other method goes on to the dashboard's check of the key.
    return bool(folder == "/static" and name) and scope["method"] in ("GET", "HEAD")


def _holder_of(scope: Scope) -> bytes | None:
    # A sign-in tries the key in its form, whatever else it carries.
    if scope["path"] == "/sign-in":
        return None
    request = Request(scope)
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        secret = request.cookies.get(cookie_name(request, "session"), "")
    return digest_of(secret) if secret.strip() else None
