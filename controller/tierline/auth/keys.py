"""The keys that the API accepts, and the dashboard's sessions and links, which stand for one."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Sequence
from datetime import timedelta

from pydantic import TypeAdapter, ValidationError

from tierline.auth.rights import Caller, Role
from tierline.base.errors import ConfigError, Conflict, InvalidRequest, NotFound
from tierline.base.validation import Name
from tierline.db.database import Database
from tierline.db.queries import Row

FIRST_ADMIN = Caller("TIERLINE_ADMIN_KEY", "admin")
# The log of changes names keys beside these, and beside user@host.
_OTHER_ACTORS = (FIRST_ADMIN.name, "canary")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
SESSION_LIFETIME = timedelta(hours=12)


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.strip().encode(errors="replace")).digest()


class Keyring:
    def __init__(self, database: Database, admin_key: str) -> None:
        if not admin_key.strip():
            raise ConfigError(f"{FIRST_ADMIN.name} is blank; set it to `openssl rand -hex 24`")
        self._database = database
        self._admin_digest = digest_of(admin_key)

    def is_first_admins(self, digest: bytes) -> bool:
        return hmac.compare_digest(digest, self._admin_digest)

    def holder_of(self, digest: bytes) -> Caller | None:
        """Nothing is cached, so a revoked key stops at once. Raises Unavailable."""
        if self.is_first_admins(digest):
            return FIRST_ADMIN
        query = """
            SELECT name, role, tenant FROM tierline.keys
            WHERE digest = :digest AND revoked_at IS NULL
        """
        return next((Caller(**row) for row in self._database.rows(query, digest=digest)), None)

    def are_in_use(self, digests: Sequence[bytes]) -> list[bool]:
        query = "SELECT digest FROM tierline.keys WHERE digest = ANY (:all) AND revoked_at IS NULL"
        stored = [digest for digest in set(digests) if not self.is_first_admins(digest)]
        found = {row["digest"] for row in self._database.rows(query, all=stored)} if stored else ()
        return [digest in found or self.is_first_admins(digest) for digest in digests]


def create_key(database: Database, name: str, role: Role, tenant: str | None = None) -> str:
    """The key itself, which cannot be had again."""
    if not _NAME.fullmatch(name):
        raise InvalidRequest(
            f"{name!a:.80} cannot name a key; use up to 64 letters, digits, `.`, `-` and `_`"
        )
    if name in _OTHER_ACTORS:
        raise InvalidRequest(f"'{name}' already has a meaning in the log; choose another name")
    try:
        TypeAdapter(Name | None).validate_python(tenant)
    except ValidationError:
        # An unset variable in `--tenant "$T"` must not give a key to every tenant.
        raise InvalidRequest(
            f"{tenant!a:.80} cannot be a tenant; give 1 to 256 characters, as tasks have it"
        ) from None
    key = f"tl_{secrets.token_hex(24)}"
    query = """
        INSERT INTO tierline.keys (digest, name, role, tenant)
        VALUES (:digest, :name, :role, :tenant) ON CONFLICT DO NOTHING RETURNING 1
    """
    if not database.rows(query, digest=digest_of(key), name=name, role=role, tenant=tenant):
        raise Conflict(f"a key is already named '{name}'; revoke it, or choose another name")
    return key


def list_keys(database: Database) -> list[Row]:
    return database.rows(
        "SELECT name, role, tenant, created_at, revoked_at FROM tierline.keys "
        "ORDER BY revoked_at NULLS FIRST, name"
    )


def revoke_key(database: Database, name: str) -> None:
    if name == FIRST_ADMIN.name:
        raise InvalidRequest(f"{name} is not stored; give it a new value, and restart the API")
    query = """
        UPDATE tierline.keys SET revoked_at = now()
        WHERE name = :name AND revoked_at IS NULL RETURNING 1
    """
    if not database.rows(query, name=name):
        raise NotFound(f"no key in use is named {name!a:.80}; `tierline key list` gives them")


def start_session(database: Database, key_digest: bytes) -> str:
    return _issue(database, key_digest, is_link=False)


def sign_in_link(database: Database, base_url: str, key: str) -> str:
    """It works once, so a copy in a browser's history or a terminal's log is of no use."""
    return f"{base_url.rstrip('/')}/sign-in?link={_issue(database, digest_of(key), is_link=True)}"


def key_of_session(database: Database, token: str) -> bytes | None:
    query = """
        SELECT key_digest FROM tierline.sign_ins
        WHERE digest = :digest AND NOT is_link AND expires_at > now()
    """
    key_digest: bytes | None = database.value(query, digest=digest_of(token))
    return key_digest


def use_link(database: Database, token: str) -> bytes | None:
    query = """
        DELETE FROM tierline.sign_ins WHERE digest = :digest AND is_link AND expires_at > now()
        RETURNING key_digest
    """
    key_digest: bytes | None = database.value(query, digest=digest_of(token))
    return key_digest


def end_session(database: Database, token: str) -> None:
    database.rows("DELETE FROM tierline.sign_ins WHERE digest = :digest", digest=digest_of(token))


def _issue(database: Database, key_digest: bytes, *, is_link: bool) -> str:
    token = secrets.token_hex(20)
    database.rows(
        """
        WITH expired AS (DELETE FROM tierline.sign_ins WHERE expires_at < now())
        INSERT INTO tierline.sign_ins VALUES (:digest, :key_digest, :is_link, now() + :lifetime)
        """,
        digest=digest_of(token),
        key_digest=key_digest,
        is_link=is_link,
        lifetime=SESSION_LIFETIME,
    )
    return token
