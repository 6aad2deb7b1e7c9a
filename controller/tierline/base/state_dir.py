"""A project's `.tierline` folder: private files, and the lock that one `tierline up` holds."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tierline.base.errors import ConfigError

_PROJECT_LOCK = "up.lock"
_LOCK_PATIENCE_S = 0.5


def prepare_state_dir(state_dir: Path) -> Path:
    """Create the folder, closed to other users and hidden from git; return its real path."""
    state_dir = state_dir.resolve()
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = state_dir.stat()
        if status.st_uid != os.geteuid():
            raise ConfigError(
                f"{state_dir} belongs to another user (uid {status.st_uid}); "
                "run Tierline as that user, or in a folder of your own"
            )
        if status.st_mode & 0o077:
            state_dir.chmod(0o700)
        if not (state_dir / ".gitignore").exists():
            write_private(state_dir / ".gitignore", "*\n")
    except OSError as error:
        raise ConfigError(
            f"cannot write to {state_dir}: {error.strerror}; use a folder that you can write to"
        ) from error
    return state_dir


def cache_dir() -> Path:
    """What all of a user's projects share: models, and the servers' programs."""
    if cache := os.environ.get("TIERLINE_CACHE"):
        return Path(cache).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tierline"


def open_private(path: str | Path, flags: int) -> int:
    """`os.open` for a file that only its owner may read; also an `opener` for `open`."""
    return os.open(path, flags, 0o600)


def write_private(path: Path, text: str) -> None:
    """Replace a file, so that a crash leaves the old text or the new and never a part."""
    temporary = path.with_name(f"{path.name}.new")
    with open(temporary, "w", encoding="utf-8", opener=open_private) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


@contextmanager
def exclusive(path: Path, what: str) -> Iterator[None]:
    """Hold a lock file. The kernel frees it when this process dies; children do not inherit it."""
    descriptor = open_private(path, os.O_RDWR | os.O_CREAT)
    try:
        # `is_running` takes the lock for an instant, which must not look like a second run.
        deadline = time.monotonic() + _LOCK_PATIENCE_S
        while not try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                pid = path.read_text().strip() or "unknown"
                raise ConfigError(
                    f"{what} is already running (pid {pid}); "
                    f"stop it first, with Ctrl-C or `kill {pid}`"
                )
            time.sleep(0.02)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"{os.getpid()}\n".encode())
        yield
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def project_lock(state_dir: Path) -> AbstractContextManager[None]:
    """Be the project's only `tierline up`, or raise ConfigError naming the one that is."""
    return exclusive(prepare_state_dir(state_dir) / _PROJECT_LOCK, "this project's Tierline")


def is_running(state_dir: Path) -> bool:
    """Whether a live process holds the project's lock. Creates nothing."""
    try:
        with (state_dir / _PROJECT_LOCK).open("rb") as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except PermissionError as error:
        raise ConfigError(
            f"{state_dir} belongs to another user; run Tierline as that user"
        ) from error
