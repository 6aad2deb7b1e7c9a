"""Tunes a policy on a history, and gives a tuning or a replay as its JSON has it."""

from collections.abc import Callable
from dataclasses import asdict, replace
from decimal import Decimal
from typing import Any

from tierline.base.errors import InvalidRequest, NotFound, suggest
from tierline.config.model import Config
from tierline.project.policy_check import surroundings
from tierline.project.policy_text import diff_lines
from tierline.project.project import Project
from tierline_policies.lint.analysis import analyse
from tierline_policies.replay import tuning
from tierline_policies.replay.history import History, Tokens
from tierline_policies.replay.search import Goal
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.quality import Floor


def tune_policy(
    project: Project,
    start: Policy,
    read_history: Callable[[], History],
    floor: Floor,
    p95_ms: float | None,
    flags: dict[str, Any],
) -> tuple[Policy | None, dict[str, Any]]:
    """The history, which is slow to read, is read only if the policy is sound."""
    project.require_tiers(start, start.version)
    around = surroundings(project)
    if findings := analyse(start, around):
        raise InvalidRequest(
            f"{start.version} fails `tierline policy check`: {findings[0].message}"
        )
    history = read_history()
    names = {step.key.step for step in history.steps()}
    if flags["step"] and flags["step"] not in names:
        raise NotFound(
            f"no task has a model step '{flags['step']}'; {suggest(flags['step'], names)}"
        )
    strong = _strong_tier(flags["strong"], project.config, history)
    goal = Goal(floor, strong, p95_ms, flags["rework_usd"], flags["step"])

    found = tuning.tune(history, start, goal, around, seed=flags["seed"])
    tuned = found.policy
    result = asdict(replace(found, policy=None)) | {
        "from": start.version,
        "to": tuned and tuned.version,
        "strong": strong,
        "policy": tuned and tuned.body(),
        "diff": diff_lines(start, tuned, start.version, tuned.version) if tuned else [],
    }
    return tuned, with_money(result)


def _strong_tier(named: str | None, config: Config, history: History) -> str:
    if named and named not in config.tiers:
        raise InvalidRequest(f"tier '{named}' is not in the config; {suggest(named, config.tiers)}")
    if named and config.tiers[named].is_learned:
        raise InvalidRequest(f"'{named}' is a learned tier, and may abstain; give another --strong")
    usd = {name: card.price_usd(Tokens(1000, 100), 1000) for name, card in history.tiers.items()}
    return named or config.baseline or max(usd, key=lambda name: usd[name])


def with_money(value: Any, *, is_money: bool = False) -> Any:
    """As decimal strings, like every amount in Tierline's JSON."""
    if isinstance(value, dict):
        return {
            key: with_money(part, is_money=key != "tier_mix" and (is_money or "_usd" in key))
            for key, part in value.items()
        }
    if isinstance(value, list):
        return [with_money(part, is_money=is_money) for part in value]
    if is_money and isinstance(value, int | float):
        return Decimal(f"{value:.12f}").normalize()
    return value
