"""The names that a project's code, config and past tasks use, which no list holds in full."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class KnownStep:
    name: str
    workflow: str | None
    """None for one in code that any workflow may call."""
    is_checked: bool | None = None
    """None if that is not known."""


@dataclass(frozen=True)
class Usage:
    steps: Collection[KnownStep] = ()
    has_run: bool = False
    """Whether any model step has."""
    computes_names: bool = False
    """Whether the code makes some step's name as it runs."""
    other_texts: Collection[str] = ()
    """The strings in such code, of which any may be a step's name."""
    kinds: Collection[str] = ()
    tenants: Collection[str] = ()
    features: Collection[str] = ()

    def steps_of(self, workflows: Sequence[str] | None) -> list[KnownStep]:
        return [s for s in self.steps if not (workflows and s.workflow) or s.workflow in workflows]
