"""A project: its config, policy and workflows, each checked against the others."""

import importlib
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from tierline.base.errors import ConfigError, InvalidRequest, TierlineError, one_line, suggest
from tierline.base.stray_calls import calling_as
from tierline.base.validation import Location
from tierline.config.environment import find_config
from tierline.config.model import Config
from tierline.config.secrets import Secrets
from tierline.config.shipped import SHIPPED, shipped_path, shipped_text
from tierline.config.yaml_file import YamlFile
from tierline.engines.registry import ConfigFile
from tierline.workflows.catalog import Catalog
from tierline.workflows.definition import Workflow
from tierline.workflows.sdk_uploads import stop_sdk_uploads
from tierline_policies.routing.policy import Policy

_TIERLINE = Path(__file__).parent.parent


@dataclass(frozen=True)
class PolicyFile:
    policy: Policy
    file: YamlFile


class Project:
    """The policy and workflows load on first use, since model workers need neither."""

    def __init__(self, config_path: Path | None = None) -> None:
        self.file = YamlFile(find_config(config_path))
        self.path = self.file.path.resolve()
        self.folder = self.file.path.parent.resolve()
        self.config: Config = self.file.parse(ConfigFile)
        self.secrets = Secrets(self.file, self.config)
        self.secrets.note_all()
        self._check_names()
        self._check_prices()

    def _check_names(self) -> None:
        self._check_data_class(["default_data_class"], self.config.default_data_class)
        for index, rule in enumerate(self.config.redactions):
            self._check_data_class(["redactions", index, "of"], rule.of)
            self._check_data_class(["redactions", index, "to"], rule.to)
        for tenant, access in self.config.tenants.items():
            for index, tier in enumerate(access.tiers):
                if tier not in self.config.tiers:
                    message = (
                        f"tier '{tier}' is not under `tiers`; {suggest(tier, self.config.tiers)}"
                    )
                    raise self.file.error(["tenants", tenant, "tiers", index], message)

    def _check_data_class(self, location: Location, name: str | None) -> None:
        if name and name not in self.config.residency:
            raise self.file.error(location, self.unknown_data_class(name))

    def _check_prices(self) -> None:
        tiers, machines = self.config.tiers, self.config.machines
        for name, tier in tiers.items():
            if tier.machine and tier.machine not in machines:
                fix = suggest(tier.machine, machines) if machines else "add it there"
                message = f"machine '{tier.machine}' is not under `machines`; {fix}"
                raise self.file.error(["tiers", name, "machine"], message)
            if name in machines and tier.price and tier.is_hardware:
                message = f"tier '{name}' has its own price, so it is a machine too; rename one"
                raise self.file.error(["machines", name], message)
        by_token = [name for name, tier in tiers.items() if not tier.is_hardware]
        if (baseline := self.config.baseline_tier) and baseline not in by_token:
            message = f"'{baseline}' is no tier priced by the token; {suggest(baseline, by_token)}"
            raise self.file.error(["baseline_tier"], message)

    def check(self) -> None:
        """Load the rest now. Raises ConfigError."""
        _ = self.has_policy and self.policy, self.catalog
        self.check_budgets()
        for key in self.config.learning.examples:
            self._check_workflow(["learning", "examples", key], key.rpartition("/")[0])
            self.examples(key)

    @property
    def has_policy(self) -> bool:
        """A project that only ingests other agents' traces routes nothing."""
        return bool(self.config.workflows) or "policy" in self.config.model_fields_set

    def check_budgets(self) -> None:
        """A cap on a misspelt workflow would cap nothing."""
        for index, budget in enumerate(self.config.budgets):
            self._check_workflow(["budgets", index, "workflow"], budget.workflow)

    def _check_workflow(self, location: Location, name: str | None) -> None:
        if name and name not in (known := self.catalog.versions()):
            raise self.file.error(location, f"unknown workflow '{name}'; {suggest(name, known)}")

    def examples(self, key: str) -> tuple[tuple[str, str], ...]:
        """Texts and their labels. Raises ConfigError."""
        from tierline.project.examples import read_examples, with_keys

        try:
            return read_examples(self.folder, self.config.learning.examples[key])
        except InvalidRequest as error:
            raise self.file.error(["learning", "examples", key], with_keys(str(error))) from None

    @property
    def policy(self) -> Policy:
        """The one that the config names. Another may have been applied since."""
        return self.policy_file.policy

    @cached_property
    def policy_file(self) -> PolicyFile:
        if self.config.policy in SHIPPED:
            return self.shipped_policy(self.config.policy)
        path = self.file.path.parent / self.config.policy
        if not path.is_file():
            fix = f"create it, or set `policy` to another file or to one of {', '.join(SHIPPED)}"
            raise self.file.error(["policy"], f"there is no file {path}; {fix}")
        return self.read_policy(path)

    def load_policy(self, path: Path) -> Policy:
        return self.read_policy(path).policy

    def read_policy(self, path: Path) -> PolicyFile:
        file = YamlFile(path)
        policy = file.parse(Policy)
        for location, tier in policy.tier_mentions():
            if tier not in self.config.tiers:
                fix = suggest(tier, self.config.tiers)
                fix += "" if fix.endswith("?") else "; or add it there, under `tiers`"
                raise file.error(location, f"tier '{tier}' is not in {self.path.name}; {fix}")
        learned = {name for name, tier in self.config.tiers.items() if tier.is_learned}
        for location, problem in policy.misuses_of(learned):
            raise file.error(location, problem)
        return PolicyFile(policy, file)

    def shipped_policy(self, name: str) -> PolicyFile:
        policy = Policy.model_validate(yaml.safe_load(shipped_text(name, self.config.tiers)))
        for _, tier in policy.tier_mentions():
            if tier not in self.config.tiers:
                raise self.file.error(
                    ["tiers"],
                    f"policy {name} needs a tier named '{tier}'; add one, "
                    f"or edit a copy from `tierline policy show {name}`",
                )
        return PolicyFile(policy, YamlFile(shipped_path(name)))

    def require_tiers(self, policy: Policy, version: str) -> None:
        """A stored version may have outlived a tier."""
        for _, tier in policy.tier_mentions():
            if tier not in self.config.tiers:
                raise ConfigError(
                    f"{version} names tier '{tier}', which is not in {self.path.name}; "
                    "add the tier again, or use another policy"
                )

    @cached_property
    def catalog(self) -> Catalog:
        catalog = Catalog()
        for index, module in enumerate(self.config.workflows):
            for workflow in _import_workflows(self.file, self.folder, index, module):
                if (name := workflow.data_class) and name not in self.config.residency:
                    raise ConfigError(f"{workflow.where}: {self.unknown_data_class(name)}")
                catalog.add(workflow)
        return catalog

    def region_bar_on(self, task: Mapping[Any, Any], region: str | None) -> str | None:
        """Why a stored task's text may not go to `region`, or None if it may."""
        try:
            workflow = self.catalog.exact(task["workflow"], task["workflow_version"])
            classes = self.config.data_classes(task["data_class"], workflow.data_class)
        except KeyError:
            # Its version is gone, so it may have had any class.
            classes = list(self.config.residency)
        return self.config.region_bar(classes, region)

    def unknown_data_class(self, name: str) -> str:
        fix = suggest(name, self.config.residency)
        return f"data class '{name}' is not under `residency` in {self.path.name}; {fix}"


def _import_workflows(file: YamlFile, folder: Path, index: int, module_name: str) -> list[Workflow]:
    """Those of the module at `index` in the file's list. Raises ConfigError."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    location = ("workflows", index)
    stop_sdk_uploads()
    try:
        with calling_as(None):
            module = importlib.import_module(module_name)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module_name}.".startswith(f"{missing}."):
            raise file.error(
                location,
                f"there is no module '{module_name}'; name a Python file "
                f"beside {file.path.name}, without `.py`",
            ) from None
        cause = (
            str(error) if isinstance(error, TierlineError) else f"{one_line(error)}; mend that line"
        )
        where = _line_at_fault(error, folder) or file.where(location)
        raise ConfigError(f"{where}: cannot load '{module_name}': {cause}") from None
    workflows = [value for value in vars(module).values() if isinstance(value, Workflow)]
    if not workflows:
        raise file.error(
            location,
            f"module '{module_name}' ({module.__file__}) has no workflow; "
            "decorate a function with @workflow, or rename a module that another one hides",
        )
    return workflows


def _line_at_fault(error: Exception, folder: Path) -> str | None:
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        is_library = "site-packages" in path.parts or path.is_relative_to(_TIERLINE)
        if path.is_relative_to(folder) and not is_library:
            return f"{path}:{frame.lineno}"
    return None
