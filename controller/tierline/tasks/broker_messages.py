"""Submissions that come by the broker. Their producer gets no reply, so refused ones are kept."""

import json
from typing import Any

from pydantic import ValidationError

from tierline.base.errors import Conflict, InvalidRequest, Unavailable, one_line
from tierline.base.limits import MAX_BODY_BYTES, shape_problem
from tierline.base.text import storable
from tierline.base.validation import describe
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.project.project import Project
from tierline.tasks.submissions import Submission, submit


def submit_message(database: Database, project: Project, message: Any) -> bool:
    """Submit for a producer that gets no reply. False if the message was refused, and kept.

    A full backlog does not refuse it: nobody would hear, and Postgres keeps it safer than Redis.
    """
    try:
        _require_within_limits(message)
        submission = Submission.model_validate(message)
        if submission.key is None:
            raise InvalidRequest("a broker message may come twice, so it needs a `key`; add one")
        submit(database, project, submission)
        return True
    except ValidationError as error:
        reason = describe(error, Submission)
    except (InvalidRequest, Conflict) as error:
        reason = str(error)
    except Unavailable:
        raise
    except Exception as error:
        reason = one_line(error)
    refuse_message(database, message, reason)
    return False


def _require_within_limits(message: Any) -> None:
    if not (written := _as_json(message)):
        raise InvalidRequest("the message is too deep to keep; flatten it")
    if problem := shape_problem(written):
        raise InvalidRequest(f"the message {problem}")
    # Escapes make `written` longer than the body that HTTP would take.
    if len(written) > MAX_BODY_BYTES:
        plain = json.dumps(message, default=str, ensure_ascii=False, separators=(",", ":"))
        if len(plain.encode(errors="replace")) > MAX_BODY_BYTES:
            raise InvalidRequest(
                f"the message is over {MAX_BODY_BYTES >> 20} MiB; send a reference to its input"
            )


def _as_json(message: Any) -> str:
    try:
        return json.dumps(message, default=str)
    except RecursionError:
        return ""


def refuse_message(database: Database, message: Any, reason: str) -> None:
    key = message.get("key") if isinstance(message, dict) else None
    database.rows(
        "INSERT INTO tierline.refused_messages (key, reason, message) "
        "VALUES (:key, :reason, :message)",
        key=storable(str(key)) if isinstance(key, str | int | float) else None,
        reason=storable(reason),
        message=_as_json(message),
    )


def list_refused_messages(database: Database, limit: int, tenant: str | None = None) -> list[Row]:
    return database.rows(
        "SELECT refused_at, key, reason, message FROM tierline.refused_messages "
        "WHERE CAST(:tenant AS text) IS NULL OR tenant = :tenant ORDER BY id DESC LIMIT :limit",
        tenant=tenant,
        limit=limit,
    )
