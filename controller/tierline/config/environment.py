"""Finds the config file and the services: from the environment, else from `tierline up`."""

import json
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from tierline.base.errors import ConfigError, Unavailable
from tierline.base.secrets import note_password_in, note_secret
from tierline.base.state_dir import write_private

CONFIG = "TIERLINE_CONFIG"
DATABASE_URL = "TIERLINE_DATABASE_URL"
BROKER_URL = "TIERLINE_BROKER_URL"
URL = "TIERLINE_URL"
ADMIN_KEY = "TIERLINE_ADMIN_KEY"
REGION = "TIERLINE_REGION"


def find_config(given: Path | None = None) -> Path:
    path = _config_path(given)
    if not path.is_file():
        raise ConfigError(
            f"there is no config file at {path}; run `tierline init`, "
            "or point --config or TIERLINE_CONFIG at yours"
        )
    return path


def state_dir(config_path: Path | None = None) -> Path:
    return _config_path(config_path).parent.resolve() / ".tierline"


def setting(name: str, config_path: Path | None = None) -> str:
    """One of the four service settings above."""
    if value := os.environ.get(name) or saved_settings(state_dir(config_path)).get(name):
        (note_secret if name == ADMIN_KEY else note_password_in)(value)
        return value
    if not (path := _config_path(config_path)).is_file():
        raise Unavailable(
            f"{name} is not set and there is no {path} here; "
            f"run this in the folder of a project that `tierline up` runs, or set {name}"
        )
    raise Unavailable(
        f"{name} is not set and `tierline up` has not run in this project; start it, or set {name}"
    )


def note_own_secrets() -> None:
    """Also those that this process never reads, since a user's code may."""
    for name in (DATABASE_URL, BROKER_URL):
        note_password_in(os.environ.get(name, ""))
    for name in (ADMIN_KEY, "TIERLINE_KEY", "HF_TOKEN", "PGPASSWORD"):
        note_secret(os.environ.get(name))


def for_libpq(database_url: str) -> str:
    """psql and psycopg do not take SQLAlchemy's name for a driver."""
    return re.sub(r"^(\w+)\+\w+://", r"\1://", database_url)


def may_use_proxy(url: str | None) -> bool:
    """A proxy named in the environment cannot reach this machine's loopback."""
    return not is_loopback(url or "")


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")


def saved_settings(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / "env.json").read_text()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"cannot read {folder / 'env.json'} ({error}); "
            "run this as the user who ran `tierline up`, or delete the file"
        ) from None


def save_settings(folder: Path, settings: dict[str, str]) -> None:
    write_private(folder / "env.json", json.dumps(settings))


def _config_path(given: Path | None) -> Path:
    path = (given or Path(os.environ.get(CONFIG) or "tierline.yaml")).expanduser()
    return path / "tierline.yaml" if path.is_dir() else path
