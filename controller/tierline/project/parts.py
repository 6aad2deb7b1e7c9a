"""The parts of a project that all hosts must agree on, as they are stored and taken back."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from tierline.base.errors import ConfigError
from tierline.base.payloads import fingerprint
from tierline.base.validation import describe
from tierline.config.model import Config
from tierline.config.shipped import SHIPPED
from tierline.engines.registry import ConfigFile
from tierline.project.project import Project

Parts = Mapping[str, Any]
"""By key of the config; None where it is not given. `policy` is the version."""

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


def parts_of(project: Project) -> Parts:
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


def edited_at(project: Project) -> datetime:
    paths = [project.path]
    if project.config.policy not in SHIPPED:
        paths.append(project.file.path.parent / project.config.policy)
    seconds = max(path.stat().st_mtime for path in paths if path.is_file())
    return datetime.fromtimestamp(seconds, UTC)


def config_following(project: Project, history: Sequence[Parts], names: Collection[str]) -> Config:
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
