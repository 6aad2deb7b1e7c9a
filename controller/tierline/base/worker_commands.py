"""Command lines for the workers, which the controller starts and never imports."""

import sys
from pathlib import Path

# That of the tasks that a process runs, or that its parent does: `serve` or `eval`.
PURPOSE = "TIERLINE_TASK_PURPOSE"
# A set of strings then has one order in every runner, so a prompt made from one replays.
WORKER_ENV = {"PYTHONHASHSEED": "0", PURPOSE: "serve"}


def python_module(module: str) -> list[str]:
    # -P keeps a file in the current folder from hiding one of Python's own modules.
    return [sys.executable, "-P", "-m", module]


def worker_command(job: str, config_path: Path, tier: str | None = None) -> list[str]:
    tier_flag = [] if tier is None else [f"--tier={tier}"]
    return [*python_module("tierline_workers"), job, f"--config={config_path}", *tier_flag]
