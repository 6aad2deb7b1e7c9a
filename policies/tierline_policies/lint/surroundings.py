"""What checking a policy needs to know of the config and the workflows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

Bars = Mapping[str, str]
"""The tiers that are barred, and why."""


@dataclass(frozen=True)
class Surroundings:
    tier_instances: Mapping[str, int]
    workflows: Mapping[str, str | None]
    """The data class of each one's tasks, unless the submitter gives another."""
    data_class_bars: Mapping[str, Bars] = field(default_factory=dict)
    tenant_bars: Mapping[str, Bars] = field(default_factory=dict)
    """`*` stands for every tenant that is not listed."""
    image_bars: Bars = field(default_factory=dict)
    tier_ranks: Mapping[str, tuple[int, float]] = field(default_factory=dict)
    """A stronger tier has a higher one, as far as the config can tell."""
    baseline: str | None = None
    """The tier that others are measured against, and so is never the cheap one."""
    learned: Collection[str] = ()
    hardware: Collection[str] = ()
