"""The keys that the API and the dashboard accept."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Sequence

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
