"""The keys that the API and the dashboard accept."""

import hashlib
import hmac
import secrets

from tierline.access import Caller, Role
from tierline.errors import Conflict, NotFound
from tierline.store.database import Database

FIRST_ADMIN = Caller("TIERLINE_ADMIN_KEY", "admin")


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.strip().encode(errors="replace")).digest()


class Keyring:
    def __init__(self, database: Database, admin_key: str) -> None:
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


def create_key(database: Database, name: str, role: Role, tenant: str | None = None) -> str:
    """The key itself, which cannot be had again."""
    key = f"tl_{secrets.token_hex(24)}"
    query = """
        INSERT INTO tierline.keys (digest, name, role, tenant)
        VALUES (:digest, :name, :role, :tenant) ON CONFLICT DO NOTHING RETURNING 1
    """
    if not database.rows(query, digest=digest_of(key), name=name, role=role, tenant=tenant):
        raise Conflict(f"a key is already named '{name}'; revoke it, or choose another name")
    return key


def revoke_key(database: Database, name: str) -> None:
    query = """
        UPDATE tierline.keys SET revoked_at = now()
        WHERE name = :name AND revoked_at IS NULL RETURNING 1
    """
    if not database.rows(query, name=name):
        raise NotFound(f"no key in use is named '{name}'; `tierline key list` gives them")
