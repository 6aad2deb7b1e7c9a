"""What a set is run on: a tier alone, a policy, or whichever policy is in force."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tierline.base.errors import InvalidRequest, NotFound, suggest
from tierline.config.shipped import SHIPPED
from tierline.db.database import Database
from tierline.project.policies import current_version, find_version, load_policy, store_policy
from tierline.project.project import Project
from tierline_policies.routing.policy import Policy, Rule

IN_FORCE = "in-force"
# With no threshold a learned tier never answers, and so could not be measured.
_LEARNED_THRESHOLD = 0.6


@dataclass(frozen=True)
class Target:
    name: str
    """Runs are compared under it, so it stays the same across a policy's versions."""
    policy_version: str


def find_targets(
    database: Database,
    project: Project,
    tiers: Sequence[str],
    policies: Sequence[str],
    folder: Path,
) -> list[Target]:
    """Stores their policies, and puts none into force. Files are looked for from `folder`."""
    names = policies or ([] if tiers else [IN_FORCE])
    targets = [_policy(database, project, name, folder) for name in names]
    for tier in tiers:
        if tier not in project.config.tiers:
            fix = suggest(tier, project.config.tiers)
            raise InvalidRequest(f"tier '{tier}' is not in {project.path.name}; {fix}")
        is_learned = project.config.tiers[tier].is_learned
        rule = Rule(route=[tier], min_confidence=_LEARNED_THRESHOLD if is_learned else None)
        policy = Policy(name=f"tier-{tier}"[:100], rules=[rule])
        store_policy(database, policy)
        targets.append(Target(f"tier {tier}", policy.version))
    return list(dict.fromkeys(targets))


def _policy(database: Database, project: Project, name: str, folder: Path) -> Target:
    path = folder / name
    if name in SHIPPED or path.is_file():
        file = project.shipped_policy(name) if name in SHIPPED else project.read_policy(path)
        store_policy(database, file.policy)
        return Target(f"policy {file.policy.name}", file.policy.version)
    version = current_version(database) if name == IN_FORCE else find_version(database, name)
    if version is None:
        raise NotFound("no policy is in force yet; run `tierline policy apply`")
    policy = load_policy(database, version)
    project.require_tiers(policy, version)
    return Target(IN_FORCE if name == IN_FORCE else f"policy {policy.name}", version)
