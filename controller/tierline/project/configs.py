"""The configs that have been in force, and how a project's folder stands to them."""

import socket
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from tierline.base.errors import ConfigError
from tierline.base.payloads import fingerprint
from tierline.base.text import storable
from tierline.base.validation import describe
from tierline.config.model import Budget, Config
from tierline.config.shipped import SHIPPED
from tierline.db.database import Database, record
from tierline.engines.registry import ConfigFile
from tierline.project.policies import activations, file_version
from tierline.project.project import Project

# Each new container is a new folder.
_FOLDERS_KEPT_FOR = timedelta(days=90)
Parts = Mapping[str, Any]
"""What all hosts must agree on, by config key; None if not given. `policy` is the version."""

_AS_WRITTEN = (
    *("timezone", "machines", "baseline_tier", "human_usd_per_hour", "budgets", "limits"),
    *("residency", "default_data_class", "tenants", "redactions", "retention"),
    *("learning.share", "traces.prompts", "traces.keep_attributes"),
)
# An address may hold a secret, so each entry is kept only as a digest.
_DESTINATIONS = ("webhooks", "traces.export")
_PRICE_KEYS = ("price", "machine", "price_provider", "price_model")
# The others, such as `base_url` and `threads`, may differ from host to host.
_TIER_KEYS = ("engine", "model", "region", "instances", *_PRICE_KEYS)


@dataclass(frozen=True)
class Snapshot:
    parts: Parts
    edited_at: datetime


def _parts_of(project: Project) -> Parts:
    content = to_jsonable_python(project.file.content)
    parts = {part: _holder(content, part).get(_key(part)) for part in _AS_WRITTEN}
    for part in _DESTINATIONS:
        entries = _holder(content, part).get(_key(part), {})
        parts[part] = {name: fingerprint(entry) for name, entry in entries.items()}
    parts["tiers"] = {
        name: {key: tier.get(key) for key in _TIER_KEYS}
        for name, tier in content.get("tiers", {}).items()
    }
    # A broken policy file stops a start, but no command that does not need it.
    with suppress(ConfigError):
        if project.has_policy:
            parts["policy"] = project.policy.version
    return parts


def _edited_at(project: Project) -> datetime:
    paths = [project.path]
    if project.config.policy not in SHIPPED:
        paths.append(project.file.path.parent / project.config.policy)
    seconds = max(path.stat().st_mtime for path in paths if path.is_file())
    return datetime.fromtimestamp(seconds, UTC)


def _config_following(project: Project, history: Sequence[Parts], names: Collection[str]) -> Config:
    """The project's config, with the named parts as in the last of `history`."""
    content, live = to_jsonable_python(project.file.content), history[-1]
    own_machines = content.get("machines", {})
    for part in set(names).intersection(_AS_WRITTEN):
        _put(_holder(content, part), _key(part), live.get(part))
    content["machines"] = own_machines | content.get("machines", {})
    for part in _DESTINATIONS:
        entries = _holder(content, part).get(_key(part), {})
        for name in [n for n in entries if live[part].get(n) != fingerprint(entries[n])]:
            del entries[name]
    for name, tier in content.get("tiers", {}).items():
        _follow_tier(tier, [parts["tiers"][name] for parts in history if name in parts["tiers"]])
    try:
        return ConfigFile.model_validate(content)
    except ValidationError as error:
        raise ConfigError(
            f"{project.path} is older than the config in force, and cannot follow it "
            f"({describe(error, ConfigFile)}); copy the current project here"
        ) from None


def _follow_tier(tier: dict[str, Any], history: Sequence[Parts]) -> None:
    """It still calls its own model at its own address, so only that model's price is true of it."""
    for stored in history:
        if (stored["engine"], stored["model"]) == (tier["engine"], tier["model"]):
            for key in _PRICE_KEYS:
                _put(tier, key, stored.get(key))
    if history and history[-1]["region"] != tier.get("region"):
        # Either the server has moved or its region was wrong, so it gets no data with a class.
        tier.pop("region", None)


def _holder(content: dict[str, Any], part: str) -> dict[str, Any]:
    section, _, _ = part.rpartition(".")
    return content.setdefault(section, {}) if section else content


def _key(part: str) -> str:
    return part.rpartition(".")[2]


def _put(holder: dict[str, Any], key: str, value: Any) -> None:
    holder.pop(key, None)
    if value is not None:
        holder[key] = value


def outdated_parts(database: Database, project: Project) -> list[str]:
    """What differs from the config in force, if the folder is older; else nothing."""
    folder = Snapshot(_parts_of(project), _edited_at(project))
    rows = database.rows("SELECT parts, edited_at, adopted_at FROM tierline.configs ORDER BY id")
    as_filed, as_in_force, set_at = _policy_and_caps(database, project, folder.parts)
    if not rows:
        # A database from before configs were kept knows only these two.
        unknown = as_filed | as_in_force
        return [part for part in set_at if part not in unknown and folder.edited_at < set_at[part]]
    history = [Snapshot(row["parts"], row["edited_at"]) for row in rows]
    live = history[-1].parts
    changed = [p for p, own in folder.parts.items() if own != live.get(p) and p not in as_in_force]
    last = database.row(
        "SELECT parts, edited_at FROM tierline.config_folders WHERE host = :host AND path = :path",
        **_place(project),
    )
    applied_at = {part: at for part, at in set_at.items() if at > rows[-1]["adopted_at"]}
    at_last_start = Snapshot(**last) if last else None
    applied_in = {
        part: sum(row["adopted_at"] < at for row in rows) - 1
        for part, at in _last_applied(database, project, folder.parts).items()
    }
    is_old = changed and _is_stale(folder, changed, history, at_last_start, applied_at, applied_in)
    return changed if is_old else []


def _is_stale(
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


def describe_outdated(project: Project, outdated: list[str]) -> str:
    return (
        f"{project.path} is older than the config in force, and differs in: {', '.join(outdated)}; "
        "copy the current project here, or go back to this one with `tierline config apply`"
    )


def follow_in_force(database: Database, project: Project) -> list[str]:
    """Gives an old project the prices and rules in force. Returns its outdated parts."""
    if outdated := outdated_parts(database, project):
        history = [r["parts"] for r in database.rows("SELECT * FROM tierline.configs ORDER BY id")]
        if not history:
            raise ConfigError(describe_outdated(project, outdated))
        project.config = _config_following(project, history, outdated)
    return outdated


def record_config(database: Database, project: Project, *, is_forced: bool = False) -> None:
    database.rows(
        """
        WITH latest AS (SELECT * FROM tierline.configs ORDER BY id DESC LIMIT 1)
        INSERT INTO tierline.configs (parts, edited_at)
        SELECT :parts, greatest(least(CAST(:edited_at AS timestamptz), now()),
                                (SELECT edited_at FROM latest))
        WHERE :parts IS DISTINCT FROM (SELECT parts FROM latest)
        """,
        parts=record(_parts_of(project)),
        edited_at=None if is_forced else _edited_at(project),
    )


def record_start(database: Database, project: Project) -> None:
    database.rows(
        "DELETE FROM tierline.config_folders WHERE started_at < now() - :kept_for",
        kept_for=_FOLDERS_KEPT_FOR,
    )
    database.rows(
        """
        INSERT INTO tierline.config_folders (host, path, parts, edited_at)
        VALUES (:host, :path, :parts, least(:edited_at, now()))
        ON CONFLICT (host, path) DO UPDATE
        SET parts = excluded.parts, edited_at = excluded.edited_at, started_at = now()
        """,
        **_place(project),
        parts=record(_parts_of(project)),
        edited_at=_edited_at(project),
    )


def note_applied(database: Database, project: Project, part: str) -> None:
    """After this, a folder that lacks that part of the deployed project is an old one."""
    parts = record({part: _parts_of(project)[part]})
    database.call("note_applied", host=socket.gethostname(), parts=parts)


def _policy_and_caps(
    database: Database, project: Project, parts: Parts
) -> tuple[set[str], set[str], dict[str, datetime]]:
    """Commands change these two with no restart.

    Returns those that are as a start last found them, those that are as in force, and when each
    was set.
    """
    [settings] = database.rows("SELECT caps, config_caps, caps_changed_at FROM tierline.settings")
    log, version = activations(database), parts.get("policy")

    is_filed = project.config.policy in SHIPPED or file_version(log) in (None, version)
    filed = {
        "budgets": _has_caps(project, settings["config_caps"]),
        "policy": is_filed or not version,
    }
    in_force = {
        "budgets": _has_caps(project, settings["caps"]),
        "policy": log and log[-1].version == version,
    }
    set_at = {"budgets": settings["caps_changed_at"]}
    set_at |= {"policy": log[-1].activated_at} if log else {}
    return {p for p in filed if filed[p]}, {p for p in in_force if in_force[p]}, set_at


def _last_applied(database: Database, project: Project, parts: Parts) -> dict[str, datetime]:
    """When its policy and caps were last applied, as from a copy that no process starts in."""
    applied = [each for each in activations(database) if each.version == parts.get("policy")]
    found = {"policy": applied[-1].activated_at} if applied else {}
    query = """
        SELECT at, details -> 'after' AS caps FROM tierline.change_log
        WHERE subject = 'budgets' AND action = 'apply' ORDER BY id
    """
    times = [row["at"] for row in database.rows(query) if _has_caps(project, row["caps"])]
    return found | ({"budgets": times[-1]} if times else {})


def _has_caps(project: Project, caps: list[dict[str, object]] | None) -> bool:
    stored = [{key: cap[key] for key in cap if key != "description"} for cap in caps or []]
    return caps is None or [*map(Budget.model_validate, stored)] == project.config.budgets


def _place(project: Project) -> dict[str, str]:
    return {"host": socket.gethostname(), "path": storable(str(project.path))}


def is_deployed(database: Database, project: Project) -> bool:
    """False for an old folder, and for a copy, as on a laptop, that no runner reads."""
    path = database.value("SELECT config_path FROM tierline.settings")
    is_there = path in (None, storable(str(project.path)))
    return is_there and not outdated_parts(database, project)
