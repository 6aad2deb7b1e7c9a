"""The dashboard's sessions, and links that start one. Each stands for a key's digest."""

import secrets
from datetime import timedelta

from tierline.auth.keys import digest_of
from tierline.db.database import Database

LIFETIME = timedelta(hours=12)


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
        lifetime=LIFETIME,
    )
    return token
