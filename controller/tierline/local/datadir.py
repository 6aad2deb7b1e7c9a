"""Where a project's servers keep their data.

A normal user's lies in the state folder. Root's lies in /var/lib, because the servers' account
may not be able to enter the project, and a user's folder is never opened up to let it.
"""

import os
import re
import secrets
from pathlib import Path

from tierline.base.errors import ConfigError
from tierline.base.state_dir import write_private
from tierline.local.account import Account, is_open_to_others, is_root, make_open_dir
from tierline.local.logs import Say

SYSTEM_DATA_DIR = Path("/var/lib/tierline")
_ID_FILE = "data-id"
_PROJECT_FILE = "project"


def find_data_dir(state_dir: Path) -> Path | None:
    """The project's own data, if it has any. Changes nothing."""
    state_dir = state_dir.resolve()
    data_id = _data_id(state_dir)
    if data_id is None:
        return state_dir / "data" if (state_dir / "data").is_dir() else None
    data_dir = SYSTEM_DATA_DIR / data_id
    if not is_root():
        raise ConfigError(
            f"this project's data was made by root, in {data_dir}; "
            f"run Tierline as root, or delete {state_dir} to start afresh"
        )
    return data_dir if data_dir.is_dir() and not _original(state_dir, data_id) else None


def prepare_data_dir(state_dir: Path, account: Account | None, say: Say) -> Path:
    data_dir = find_data_dir(state_dir)
    if account is None:
        (state_dir / "data").mkdir(mode=0o700, exist_ok=True)
        return state_dir / "data"
    if data_dir == state_dir / "data":
        raise ConfigError(
            f"the data in {data_dir} was made by a normal user, and Postgres refuses root; "
            "run Tierline as that user, or delete that folder to start afresh"
        )
    data_dir = data_dir or _allot(state_dir, say)
    # The account may pass through, but not list or replace root's files here.
    os.chown(data_dir, 0, account.pw_gid)
    data_dir.chmod(0o710)
    return data_dir


def claim(data_dir: Path, state_dir: Path) -> None:
    """Note where the project now is, so that a later copy can be told from a move."""
    if data_dir.parent == SYSTEM_DATA_DIR:
        write_private(data_dir / _PROJECT_FILE, str(state_dir))


def forget(state_dir: Path) -> None:
    (state_dir / _ID_FILE).unlink(missing_ok=True)


def _allot(state_dir: Path, say: Say) -> Path:
    if old_id := _data_id(state_dir):
        original = _original(state_dir, old_id)
        why = (
            f"This project is a copy of {original.parent}, which keeps its data"
            if original
            else f"This project's data is no longer in {SYSTEM_DATA_DIR / old_id}"
        )
        say(f"{why}; starting with an empty database")
    make_open_dir(SYSTEM_DATA_DIR)
    if not is_open_to_others(SYSTEM_DATA_DIR):
        raise ConfigError(
            f"the servers' account cannot enter {SYSTEM_DATA_DIR}; "
            f"run `chmod o+x {SYSTEM_DATA_DIR}`, or run Tierline as a normal user"
        )
    data_dir = SYSTEM_DATA_DIR / secrets.token_hex(8)
    write_private(state_dir / _ID_FILE, data_dir.name)
    data_dir.mkdir(mode=0o700)
    return data_dir


def _data_id(state_dir: Path) -> str | None:
    path = state_dir / _ID_FILE
    try:
        data_id = path.read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return None
    # It becomes part of a path that root may delete.
    if not re.fullmatch(r"[0-9a-f]{16}", data_id):
        raise ConfigError(
            f"{path} is damaged; it must hold the name of this project's folder "
            f"in {SYSTEM_DATA_DIR}, or be deleted to start afresh"
        )
    return data_id


def _original(state_dir: Path, data_id: str) -> Path | None:
    """The state folder that this one was copied from, if that still uses the data."""
    try:
        claimant = Path((SYSTEM_DATA_DIR / data_id / _PROJECT_FILE).read_text(encoding="utf-8"))
    except FileNotFoundError:
        return None
    return claimant if _data_id(claimant) == data_id and not claimant.samefile(state_dir) else None
