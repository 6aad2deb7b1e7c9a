"""Signs browsers in, and keeps other sites from acting through them."""

import hmac
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response

from tierline.auth.keys import SESSION_LIFETIME, Keyring, digest_of, key_of_session, start_session
from tierline.auth.rights import Caller
from tierline.base.errors import Forbidden
from tierline.db.database import Database

_TELL_OF_TLS = ("x-forwarded-proto", "forwarded", "origin")
_HTTPS = re.compile(r'(^|proto="?)https\b', re.IGNORECASE)


@dataclass(frozen=True)
class Session:
    caller: Caller
    secret: str

    @property
    def form_token(self) -> str:
        return hmac.new(digest_of(self.secret), b"form", "sha256").hexdigest()

    def check_form(self, token: str) -> None:
        if not hmac.compare_digest(digest_of(token), digest_of(self.form_token)):
            raise Forbidden("this form is from another sign-in or another site; send it again")


class Sessions:
    def __init__(self, database: Database, keyring: Keyring) -> None:
        self._database = database
        self._keyring = keyring

    def of(self, request: Request) -> Session | None:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            key_digest: bytes | None = digest_of(secret)
        else:
            secret = request.cookies.get(cookie_name(request, "session"), "")
            key_digest = key_of_session(self._database, secret) if secret else None
        caller = key_digest and self._keyring.holder_of(key_digest)
        return Session(caller, secret) if caller else None

    def start(self, request: Request, response: Response, key_digest: bytes | None) -> bool:
        if not (key_digest and self._keyring.holder_of(key_digest)):
            return False
        token = start_session(self._database, key_digest)
        set_cookie(request, response, "session", token, int(SESSION_LIFETIME.total_seconds()))
        return True


def refuse_other_sites(request: Request) -> None:
    """Also guards the sign-in form, which has no session to tie a token to."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        is_own = site in ("same-origin", "none")
    else:
        hosts = (request.headers.get("host"), request.headers.get("x-forwarded-host"))
        is_own = origin is None or origin.partition("://")[2] in hosts
    if not is_own:
        raise Forbidden("the form came from another site; open the dashboard and send it there")


def local_path(wanted: str) -> str:
    """Where to go after signing in, which must not be another site."""
    is_path = wanted.startswith("/") and wanted.isprintable() and wanted[1:2] not in ("/", "\\")
    return wanted if is_path and not urlsplit(wanted).netloc else "/"


def cookie_name(request: Request, purpose: str) -> str:
    """Cookies ignore ports, and two projects on one machine must not sign each other out."""
    return f"tierline-{purpose}-{digest_of(request.headers.get('host', '')).hex()[:8]}"


def set_cookie(request: Request, response: Response, purpose: str, value: str, age_s: int) -> None:
    # Whichever tells of TLS: a proxy may add no header, but the browser names a form's origin.
    headers = (request.headers.get(name, "") for name in _TELL_OF_TLS)
    is_tls = any(_HTTPS.search(said) for said in (request.url.scheme, *headers))
    name = cookie_name(request, purpose)
    response.set_cookie(name, value, age_s, httponly=True, samesite="lax", secure=is_tls)
