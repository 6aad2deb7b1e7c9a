"""Finds the policy that an argument names: a shipped one, a file or a stored version."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import yaml

from tierline.base.errors import ConfigError, InvalidRequest, NotFound, Unavailable
from tierline.config import environment
from tierline.config.shipped import SHIPPED, shipped_text
from tierline.config.yaml_file import YamlFile
from tierline.db.database import Database
from tierline.db.migrate import open_database
from tierline.project.configs import is_deployed
from tierline.project.policies import current_version, find_version, load_policy
from tierline.project.policy_check import Problem, check_policy, with_stored_names
from tierline.project.project import PolicyFile, Project
from tierline_policies.lint.usage import Usage
from tierline_policies.routing.policy import Policy


@dataclass(frozen=True)
class Found:
    policy: Policy
    version: str


class PolicySources:
    """Opens only what is asked for: a check needs no database, and a history no config."""

    @cached_property
    def project(self) -> Project:
        return Project()

    @cached_property
    def database(self) -> Database:
        return open_database()

    def has_config(self) -> bool:
        with suppress(ConfigError):
            return bool(environment.find_config())
        return False

    def configs_policy(self) -> Policy | None:
        """A broken file must not stand in the way of putting another policy into force."""
        with suppress(ConfigError):
            return self.project.policy if is_deployed(self.database, self.project) else None
        return None

    def file(self, name: str | None) -> PolicyFile:
        if name is None:
            return self.project.policy_file
        if name in SHIPPED:
            return self.project.shipped_policy(name)
        if not Path(name).is_file():
            raise _no_such_file(name)
        return self.project.read_policy(Path(name))

    def problems(self, source: PolicyFile) -> list[Problem]:
        return check_policy(self.project, source, self._with_history)

    def _with_history(self, usage: Usage) -> Usage:
        """A check in CI has no database, or one that is not yet migrated."""
        with suppress(ConfigError, Unavailable):
            return with_stored_names(usage, self.database)
        return usage

    def any(self, name: str | None) -> Found:
        """With no name, the version in force."""
        if name in SHIPPED:
            policy = Policy.model_validate(yaml.safe_load(self.shipped_text(name)))
        elif name and Path(name).is_file():
            policy = YamlFile(Path(name)).parse(Policy)
        elif name and ("/" in name or name.endswith((".yaml", ".yml"))):
            raise _no_such_file(name)
        else:
            return self.stored(name)
        return Found(policy, policy.version)

    def stored(self, name: str | None) -> Found:
        version = (
            current_version(self.database) if name is None else find_version(self.database, name)
        )
        if version is None:
            raise NotFound("no policy is in force yet; run `tierline policy apply`")
        return Found(load_policy(self.database, version), version)

    def configured(self) -> Found:
        return Found(self.project.policy, self.project.policy.version)

    def runnable(self, version: str) -> Found:
        """A stored version, checked against the config's tiers if there is a config here."""
        found = self.stored(version)
        if self.has_config():
            self.project.require_tiers(found.policy, found.version)
        return found

    def shipped_text(self, name: str) -> str:
        return shipped_text(name, self.project.config.tiers if self.has_config() else ())


def _no_such_file(name: str) -> InvalidRequest:
    return InvalidRequest(f"there is no file {name}; name a file, or one of: {', '.join(SHIPPED)}")
