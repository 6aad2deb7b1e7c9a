"""Fetches the demo's models; the stand-in's is no tier of its project."""

import tempfile
from pathlib import Path

import yaml

from tierline.base.errors import ConfigError
from tierline.local import fetching


def fetch_models(models: list[str]) -> None:
    """Raises ConfigError."""
    # Only a worker can convert a model, and it takes the names from a config.
    tiers = {
        f"model-{number}": {"engine": "llama.cpp", "model": model, "price": {"usd_per_hour": 0}}
        for number, model in enumerate(models)
    }
    with tempfile.TemporaryDirectory() as scratch:
        config_path = Path(scratch) / "tierline.yaml"
        config_path.write_text(yaml.safe_dump({"workflows": ["unused"], "tiers": tiers}))
        try:
            fetching.fetch_models(config_path)
        except ConfigError as error:
            # Without the scratch config's name, which the user never saw.
            raise ConfigError(str(error).split(": ", 1)[-1]) from None
