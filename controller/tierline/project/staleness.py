"""Tells a folder that was edited from one that is older than the config in force."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from tierline.project.parts import Parts


@dataclass(frozen=True)
class Snapshot:
    parts: Parts
    edited_at: datetime


def is_stale(
    folder: Snapshot,
    changed: Collection[str],
    history: Sequence[Snapshot],
    at_last_start: Snapshot | None,
    applied_at: Mapping[str, datetime],
    applied_in: Mapping[str, int],
) -> bool:
    """`changed` are the parts that it would change; `applied_at`, when a command last set some.

    `applied_in` is the place in `history` at which a command last applied the folder's own value.
    Files' times alone would not do, since a checkout or a copy makes old files look new.
    """
    if not changed:
        return False
    live = history[-1]
    if at_last_start:
        before = at_last_start.parts
        if any(before.get(part) == folder.parts[part] for part in changed):
            return True
        if all(before.get(part) == live.parts.get(part) for part in changed):
            return folder.edited_at < at_last_start.edited_at
    if folder.edited_at < max(applied_at.get(part, live.edited_at) for part in changed):
        return True
    held_by = {
        part: [age for age, past in enumerate(history) if past.parts.get(part) == value]
        for part, value in folder.parts.items()
    }
    # A value that was replaced is set back on purpose only in a folder that has something later.
    latest_news = max((ages[0] for ages in held_by.values() if ages), default=0)
    last_held = {part: max([*held_by[part], applied_in.get(part, -1)]) for part in changed}
    return any(age >= latest_news for age in last_held.values())
