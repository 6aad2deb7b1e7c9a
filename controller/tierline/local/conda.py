"""Installs conda-forge's build of a server, once for all of a user's projects."""

import fcntl
import os
import shutil
import stat
from pathlib import Path

from tierline.base.errors import ConfigError, Unavailable
from tierline.base.state_dir import cache_dir, open_private, try_lock
from tierline.local.account import is_open_to_others, is_root, make_open_dir
from tierline.local.children import Children, Command
from tierline.local.logs import Log, Say

_ROOT_CACHE = Path("/var/cache/tierline")
# A conda prefix has its own path compiled in, so it cannot be built aside and renamed.
_COMPLETE = ".tierline-complete"


def find_installer() -> str | None:
    # `micromamba` and `conda` are often shell functions, which leave these variables behind.
    env = os.environ
    for name in ("micromamba", env.get("MAMBA_EXE"), "mamba", "conda", env.get("CONDA_EXE")):
        if name and (path := shutil.which(name)):
            return path
    return None


def programs_dir() -> Path:
    cache = cache_dir()
    if is_root() and not is_open_to_others(cache / "programs"):
        cache = _ROOT_CACHE  # The servers' account cannot enter root's home.
    return cache / "programs"


def installed_bin_dirs(package: str) -> list[Path]:
    markers = sorted(programs_dir().glob(f"{package}*/{_COMPLETE}"))
    return [marker.parent / "bin" for marker in markers]


def install(installer: str, spec: str, folder: str, children: Children, log: Log, say: Say) -> None:
    """Install `spec` in a folder of the cache, unless another process gets there first."""
    prefix = programs_dir() / folder
    try:
        if is_root():
            make_open_dir(prefix.parent)
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with open(prefix.with_name(f".{folder}.lock"), "ab", opener=open_private) as lock:
            if not try_lock(lock.fileno(), fcntl.LOCK_EX):
                say(f"Waiting for another Tierline to finish installing {folder}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not (prefix / _COMPLETE).exists():
                say(f"Installing {spec} from conda-forge in {prefix} (only this once)")
                _create(installer, spec, prefix, children, log)
    except OSError as error:
        raise ConfigError(
            f"cannot install {spec} in {prefix}: {error.strerror}; "
            "set TIERLINE_CACHE to a folder that you can write to"
        ) from error


def _create(installer: str, spec: str, prefix: Path, children: Children, log: Log) -> None:
    # Installed files are hard links into the package cache. A cache of our own keeps the modes
    # of the user's files out of this prefix, and ours out of the user's.
    downloads = prefix.with_name(f".{prefix.name}.downloads")
    for unfinished in (prefix, downloads):
        shutil.rmtree(unfinished, ignore_errors=True)
    argv = [installer, "create", "--yes", "--prefix", str(prefix)]
    argv += ["--override-channels", "--channel", "conda-forge", spec]
    env = {**os.environ, "CONDA_PKGS_DIRS": str(downloads)}
    try:
        succeeded = children.run(Command(argv, env, prefix.parent, umask=0o022), log)
    finally:
        shutil.rmtree(downloads, ignore_errors=True)
    if not succeeded:
        raise Unavailable(
            f"{Path(installer).name} could not install {spec} "
            f"({log.last_line('critical', 'Error')}); check the network and {log.path}"
        )
    # The servers' account may run these programs, and nobody but their owner change them.
    for path in [prefix, *prefix.rglob("*")]:
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644)
    (prefix / _COMPLETE).touch()
