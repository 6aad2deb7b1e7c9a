"""Writes the demo's project, with a stand-in or a paid API as its frontier tier."""

import os
import sys
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from tierline.base.errors import ConfigError
from tierline.base.state_dir import project_lock
from tierline.config import environment

LOCAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STAND_IN_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_MOST_THREADS = 4
_HEADER = "# Written anew by each `tierline demo`. Its other files are left as you edit them.\n"


@dataclass(frozen=True)
class PaidApi:
    model: str
    usd_per_mtok: tuple[float, float]
    base_url: str
    api_key_env: str
    cap_usd: float


def write_project(folder: Path, paid: PaidApi | None, stand_in_port: int) -> Path:
    """Returns the config's path."""
    config_path = folder / "tierline.yaml"
    try:
        if config_path.exists() and not config_path.read_text(errors="replace").startswith(_HEADER):
            raise ConfigError(f"{config_path} is not the demo's; give another folder with --dir")
        folder.mkdir(parents=True, exist_ok=True)
        for file in (files("tierline.demo") / "project").iterdir():
            if file.is_file() and not (folder / file.name).exists():
                (folder / file.name).write_bytes(file.read_bytes())
        config = yaml.safe_dump(_config(paid, stand_in_port), sort_keys=False)
        # A demo that is running here must keep its config.
        with project_lock(environment.state_dir(config_path)):
            config_path.write_text(_HEADER + config)
    except OSError as error:
        raise ConfigError(
            f"cannot write to {folder}: {error.strerror}; give another --dir"
        ) from None
    return config_path


def threads_for_each_model() -> int:
    """Like `nproc`, it goes by the cores that this process may use, and by OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked) if asked.isdecimal() and int(asked) else cores, _MOST_THREADS)


def _config(paid: PaidApi | None, stand_in_port: int) -> dict[str, Any]:
    input_usd, output_usd = paid.usd_per_mtok if paid else (2, 8)
    frontier = {
        "engine": "openai",
        "model": paid.model if paid else STAND_IN_MODEL,
        "base_url": paid.base_url if paid else f"http://127.0.0.1:{stand_in_port}/v1",
        **({"api_key_env": paid.api_key_env} if paid else {}),
        "region": "cloud",
        "price": {"input_usd_per_mtok": input_usd, "output_usd_per_mtok": output_usd},
    }
    local = {
        "engine": "llama.cpp",
        "model": LOCAL_MODEL,
        "threads": threads_for_each_model(),
        "region": "onprem",
        "price": {"usd_per_hour": 0.08},
    }
    learned = {
        "engine": "learned",
        "model": EMBEDDING_MODEL,
        "region": "onprem",
        "price": {"usd_per_hour": 0.08},
    }
    return {
        "workflows": ["support", "triage"],
        "policy": "tiered.yaml",
        "tiers": {"local": local, "learned": learned, "frontier": frontier},
        "learning": {"examples": {"triage/sort": "examples.csv"}},
        "budgets": [{"per": "day", "usd": paid.cap_usd}] if paid else [],
        "human_usd_per_hour": 30,
        # Few at once, so that tickets finish steadily and wait little for a model.
        "runner": {"threads": 3},
    }
