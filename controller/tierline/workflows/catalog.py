"""The workflows that a process has loaded, by name and version."""

from collections.abc import Iterator

from tierline.base.errors import ConfigError, InvalidRequest, suggest
from tierline.workflows.definition import Workflow


class Catalog:
    def __init__(self) -> None:
        self._versions: dict[str, dict[int, Workflow]] = {}

    def add(self, workflow: Workflow) -> None:
        # Read now, so that a bad input type stops the start and not the first task.
        workflow.input_schema  # noqa: B018
        versions = self._versions.setdefault(workflow.name, {})
        first = versions.setdefault(workflow.version, workflow)
        if first is not workflow:
            raise ConfigError(
                f"{workflow.where}: workflow '{workflow.name}' version {workflow.version} is also "
                f"defined at {first.where}; change the `name` or the `version` of one"
            )

    def newest(self, name: str) -> Workflow:
        if name not in self._versions:
            fix = suggest(name, self._versions)
            fix += "" if fix.endswith("?") else "; or restart Tierline, if it has just been added"
            raise InvalidRequest(f"unknown workflow '{name}'; {fix}")
        return self._versions[name][max(self._versions[name])]

    def exact(self, name: str, version: int) -> Workflow:
        return self._versions[name][version]

    def versions(self) -> dict[str, list[int]]:
        return {name: sorted(versions) for name, versions in self._versions.items()}

    def __iter__(self) -> Iterator[Workflow]:
        """The newest version of each."""
        return map(self.newest, self._versions)
