"""Runs `tierline policy tune` apart from any request, and keeps its latest results.

It is a process of its own because seconds of Python in a thread would slow every API call.
"""

import json
import logging
import subprocess
import sys
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_MOST_KEPT = 16
_TIMEOUT_S = 300
_FRESH_FOR = timedelta(hours=1)
# The first tasks or labels may be only moments away, but an open page must not keep a core busy.
_FRESH_WITHOUT_CURVE_FOR = timedelta(minutes=1)
_REST_FOR_EACH_SECOND = 30


@dataclass(frozen=True)
class Question:
    config_path: Path
    version: str
    """The one in force, so that a change of policy is a new question."""
    floors: tuple[tuple[str, float], ...]
    """Measures and levels. The first that has evidence is used."""
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Tuned:
    began_at: datetime
    flags: list[str]
    result: dict[str, Any] | None
    problem: str | None = None

    @property
    def has_curve(self) -> bool:
        return bool(self.result and self.result["steps"])


class Tunings:
    """One runs at a time. A question that finds it busy is taken up when it is asked again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[Question, tuple[Tuned, datetime]] = {}
        self._is_busy = False

    def ask(self, question: Question) -> tuple[Tuned | None, bool]:
        """The latest result, and whether a newer one is awaited."""
        with self._lock:
            kept, fresh_until = self._kept.get(question, (None, None))
            if fresh_until and datetime.now(UTC) < fresh_until:
                return kept, False
            if not self._is_busy:
                threading.Thread(target=self._work, args=(question,), daemon=True).start()
                self._is_busy = True
            return kept, True

    def forget(self, question: Question) -> None:
        with self._lock:
            self._kept.pop(question, None)

    def _work(self, question: Question) -> None:
        began_at = datetime.now(UTC)
        try:
            for floor in question.floors:
                tuned = _tune(question, floor)
                if tuned.has_curve or tuned.problem:
                    break
            now = datetime.now(UTC)
            fresh_for = _FRESH_FOR if tuned.has_curve else _FRESH_WITHOUT_CURVE_FOR
            fresh_for = max(fresh_for, (now - began_at) * _REST_FOR_EACH_SECOND)
            with self._lock:
                self._kept.pop(question, None)
                self._kept[question] = tuned, now + fresh_for
                if len(self._kept) > _MOST_KEPT:
                    del self._kept[next(iter(self._kept))]
        finally:
            self._is_busy = False


def _tune(question: Question, floor: tuple[str, float]) -> Tuned:
    began_at = datetime.now(UTC)
    flags = [f"--{floor[0].replace('_', '-')}={floor[1]}", *question.flags]
    command = [sys.executable, "-P", "-m", "tierline", "policy", "tune", "--json", *flags]
    try:
        done = subprocess.run(
            [*command, f"--config={question.config_path}"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return Tuned(began_at, flags, None, f"it took over {_TIMEOUT_S} s; pick fewer days")
    except OSError as error:
        return Tuned(began_at, flags, None, f"the command did not start ({error.strerror})")
    try:
        # A workflow's module may print as it is imported.
        printed = "{" + f"\n{done.stdout}".rpartition("\n{\n")[2]
        return Tuned(began_at, flags, json.loads(printed))
    except ValueError:
        _, is_named, problem = f"\n{done.stderr}".rpartition("\nError: ")
        if not is_named:
            log.error("`tierline policy tune` ended with %s: %s", done.returncode, done.stderr)
            problem = "the command failed; see the API's log"
        return Tuned(began_at, flags, None, problem.strip())
