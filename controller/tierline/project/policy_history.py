"""Reads the log of activations as a history of changes, and finds where a rollback goes."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Literal

Source = Literal["start", "apply", "rollback"]


@dataclass(frozen=True)
class Activation:
    version: str
    source: Source
    """`start` also says that this is what the config's file then held."""
    activated_at: datetime
    note: str | None


def changes(log: Sequence[Activation]) -> list[Activation]:
    """Without the entries that repeat the version in force."""
    return [next(run) for _, run in groupby(log, key=lambda entry: entry.version)]


def version_before(log: Sequence[Activation]) -> str | None:
    """A rollback forgets the versions that it passes, so the next one goes further back."""
    trail: list[str] = []
    for change in changes(log):
        if change.source == "rollback" and change.version in trail:
            while trail[-1] != change.version:
                trail.pop()
        else:
            trail.append(change.version)
    return trail[-2] if len(trail) > 1 else None
