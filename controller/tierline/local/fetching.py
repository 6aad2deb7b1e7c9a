"""Fetches models before anything starts, where the wait can be seen."""

import os
import subprocess
from pathlib import Path

from rich.console import Console

from tierline.base.errors import ConfigError
from tierline.base.worker_commands import worker_command


def fetch_models(config_path: Path, model: str | None = None) -> None:
    """Download and convert `model`, or else the config's, unless cached. Raises ConfigError."""
    argv = worker_command("fetch-models", config_path) + ([f"--model={model}"] if model else [])
    console = Console(stderr=True, soft_wrap=True)
    error = "the models could not be fetched; try again"
    with (
        console.status("Getting the models (on the first run only)"),
        subprocess.Popen(
            argv,
            env={**os.environ, "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as fetch,
    ):
        assert fetch.stdout
        try:
            for line in fetch.stdout:
                if line.startswith("Error: "):
                    error = line.strip().removeprefix("Error: ")
                else:
                    console.out(line.rstrip(), highlight=False)
            fetch.wait()
        finally:
            fetch.kill()
    if fetch.returncode:
        raise ConfigError(error)
