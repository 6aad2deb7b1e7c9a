"""Every value that a label may take."""

from collections.abc import Iterable

from tierline.project.project import Project

OTHER = "other"
NONE = "none"


class Labels:
    def __init__(self, project: Project) -> None:
        self.workflows = _with(project.catalog.versions(), OTHER)
        self.tiers = _with(project.config.tiers, OTHER)
        self.payees = _with(self.tiers, NONE)
        """Tiers, and one for the charges of tools and people."""
        self.pools = [n for n, tier in project.config.tiers.items() if tier.has_workers]


def _with(names: Iterable[str], extra: str) -> list[str]:
    return list(dict.fromkeys([*names, extra]))
