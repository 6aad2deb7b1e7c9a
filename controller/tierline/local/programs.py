"""Finds the Postgres and Redis programs, or gets them."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tierline.base.errors import ConfigError
from tierline.local import conda
from tierline.local.account import is_open_to_others, is_root
from tierline.local.children import Children
from tierline.local.logs import Log, Say

# Where packages put servers without adding them to PATH: Debian, RPM, Alpine, Homebrew, macOS apps.
SYSTEM_BIN_DIRS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "usr/libexec/postgresql*",
    "usr/local/pgsql/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
    "Applications/Postgres.app/Contents/Versions/*/bin",
    "opt/homebrew/bin",
    "usr/local/bin",
    "usr/bin",
)


@dataclass(frozen=True)
class Kind:
    name: str
    executables: tuple[str, ...]
    min_version: str
    conda_package: str
    system_packages: dict[str, str]
    url_variable: str


POSTGRES = Kind(
    name="Postgres",
    executables=("postgres",),
    min_version="14",
    conda_package="postgresql",
    system_packages={"apt": "postgresql", "dnf": "postgresql-server", "brew": "postgresql@17"},
    url_variable="TIERLINE_DATABASE_URL",
)
REDIS = Kind(
    name="Redis",
    executables=("redis-server", "valkey-server"),
    min_version="6.2",
    conda_package="redis-server",
    system_packages={"apt": "redis-server", "dnf": "redis", "brew": "redis"},
    url_variable="TIERLINE_BROKER_URL",
)


def find(kind: Kind, major: int | None = None) -> Path | None:
    """The first usable program, of that major version if one is given."""
    for path in dict.fromkeys(_candidates(kind)):
        version = _version(path)
        if version >= _numbers(kind.min_version) and major in (None, version[0]):
            return path
    return None


def obtain(kind: Kind, major: int | None, children: Children, log: Log, say: Say) -> Path:
    """An installed program, else conda-forge's, else a ConfigError that says how to install it."""
    if program := find(kind, major):
        return program
    package = kind.conda_package
    spec = f"{package}={major}" if major else f"{package}>={kind.min_version}"
    folder = f"{package}-{major}" if major else package
    conda.install(_installer(kind, major), spec, folder, children, log, say)
    if program := find(kind, major):
        return program
    raise ConfigError(
        f"the {kind.name} in {conda.programs_dir() / folder} does not run; "
        "delete that folder to have it installed again"
    )


def describe(kind: Kind, major: int | None = None) -> str:
    """What `obtain` would do, or the error that it would raise. Changes nothing."""
    if program := find(kind, major):
        return f"version {'.'.join(map(str, _version(program)))}, {program}"
    how = f"from conda-forge with {Path(_installer(kind, major)).name}, in {conda.programs_dir()}"
    return f"not installed; `tierline up` will install it {how}"


def _installer(kind: Kind, major: int | None) -> str:
    """With none, a ConfigError says how else to get the program."""
    if installer := conda.find_installer():
        return installer
    packages = kind.system_packages
    problem = f"{kind.name} {kind.min_version} or later is not installed"
    if major:
        problem = f"this project's data needs {kind.name} {major}, which is not installed"
        packages = {
            "apt": f"postgresql-{major}",
            "dnf": f"postgresql{major}-server",
            "brew": f"postgresql@{major}",
        }
    manager = "brew" if sys.platform == "darwin" else "dnf" if shutil.which("dnf") else "apt"
    sudo = "" if manager == "brew" or is_root() else "sudo "
    raise ConfigError(
        f"{problem}; run `{sudo}{manager} install {packages[manager]}`, "
        f"or install micromamba, or set {kind.url_variable} to a server of your own"
    )


def _candidates(kind: Kind) -> Iterator[Path]:
    folders = [Path(folder).absolute() for folder in os.get_exec_path() if folder]
    for pattern in SYSTEM_BIN_DIRS:
        folders += sorted(Path("/").glob(pattern), key=lambda at: _numbers(str(at)), reverse=True)
    for folder in folders + conda.installed_bin_dirs(kind.conda_package):
        for name in kind.executables:
            path = folder / name
            if not os.access(path, os.X_OK):
                continue
            # Postgres's tools lie beside the real file. Redis's link must be kept: Debian's
            # points at redis-check-rdb, and the program acts on the name that it was run by.
            if kind is POSTGRES:
                path = path.resolve()
                if not path.with_name("initdb").exists():
                    continue
            if not is_root() or is_open_to_others(path):
                yield path


def _version(path: Path) -> tuple[int, ...]:
    try:
        output = subprocess.check_output(
            [path, "--version"], text=True, stderr=subprocess.DEVNULL, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return ()
    match = re.search(r"(?:\(PostgreSQL\) |v=)([\d.]+)", output)
    return _numbers(match[1]) if match else ()


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text))
