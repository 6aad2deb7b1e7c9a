"""Picks each figure from the best source that has it, and remembers which that was."""

from collections.abc import Mapping
from typing import Any, Literal

Source = Literal["given", "measured", "bench", "config", "derived", "assumption", "example"]
Candidate = tuple[float | None, Source, str]


class Origins:
    def __init__(self, given: Mapping[str, float]) -> None:
        self.given = given
        self._rows: dict[tuple[str, str], dict[str, Any]] = {}

    def pick(self, about: str, name: str, *candidates: Candidate | None) -> float | None:
        """The input of that name if it was given, else the first candidate that has a value."""
        given: Candidate = (self.given.get(name), "given", "")
        known = (each for each in (given, *candidates) if each and each[0] is not None)
        value, source, how = next(known, (None, "unknown", ""))
        shown = None if value is None else float(f"{value:.10g}")
        row = {"about": about, "input": name, "value": shown, "source": source, "how": how}
        self._rows[about, name] = row
        return value

    def number(self, about: str, name: str, *candidates: Candidate | None) -> float:
        """Where the last candidate always has a value."""
        value = self.pick(about, name, *candidates)
        assert value is not None
        return value

    def rows(self) -> list[dict[str, Any]]:
        """An option's figure that is the same for every step is listed once."""
        alike: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for (about, name), row in self._rows.items():
            alike.setdefault((about.partition(" for ")[0], name), []).append(row)
        steps = [about for about, name in self._rows if name == "latency-target"]
        rows: list[dict[str, Any]] = []
        for (about, _), own in alike.items():
            merged = [row | {"about": about} for row in own]
            is_of_all = len(own) == len(steps) and all(row == merged[0] for row in merged)
            rows += merged[:1] if is_of_all else own
        order = list(dict.fromkeys([*steps, *(row["about"] for row in rows)]))
        return sorted(rows, key=lambda row: order.index(row["about"]))
