"""Lets a command name a task by its key."""

from contextlib import suppress
from uuid import UUID

from tierline.base.errors import Conflict, InvalidRequest
from tierline.client import Client, TaskHandle


def task_named(client: Client, id_or_key: str) -> TaskHandle:
    """What has the form of an id is one. Raises Conflict for a key that several tenants use."""
    found = []
    with suppress(InvalidRequest):
        found = [] if _is_id(id_or_key) else client.tasks(key=id_or_key, limit=2)
    if len(found) > 1:
        raise Conflict(
            f"several tenants have a task with key '{id_or_key}'; "
            "give its id, from `tierline list --key`"
        )
    return client.task(found[0]["id"] if found else id_or_key)


def _is_id(written: str) -> bool:
    try:
        return bool(UUID(written))
    except ValueError:
        return False
