"""Finds the Postgres and Redis programs, or gets them."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tierline.base.errors import ConfigError
from tierline.local import conda
from tierline.local.account import is_open_to_others, is_root
from tierline.local.children import Children
from tierline.local.logs import Log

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


@dataclass(frozen=True)
class Program:
    path: Path
    version: tuple[int, ...]


@dataclass(frozen=True)
class Finding:
    """One line of `tierline doctor`. `ok` means that `tierline up` needs nothing from the user."""

    name: str
    ok: bool
    detail: str


def find(kind: Kind, major: int | None = None) -> Program | None:
    """The first usable program, of that major version if one is given."""
    for path in dict.fromkeys(_candidates(kind)):
        version = _version(path)
        if version >= _numbers(kind.min_version) and major in (None, version[0]):
            return Program(path, version)
    return None


def obtain(
    kind: Kind, major: int | None, children: Children, log: Log, say: Callable[[str], None]
) -> Program:
    """An installed program, else conda-forge's, else a ConfigError that says how to install it."""
    if program := find(kind, major):
        return program
    if installer := conda.find_installer():
        package = kind.conda_package
        spec = f"{package}={major}" if major else f"{package}>={kind.min_version}"
        folder = f"{package}-{major}" if major else package
        conda.install(installer, spec, folder, children, log, say)
        if program := find(kind, major):
            return program
        raise ConfigError(
            f"the {kind.name} in {conda.programs_dir() / folder} does not run; "
            "delete that folder to have it installed again"
        )
    raise ConfigError(_advice(kind, major))


def describe(postgres_major: int | None = None) -> list[Finding]:
    """Which programs would be used, or how they would be got. Changes nothing."""
    return [_describe(POSTGRES, postgres_major), _describe(REDIS, None)]


def _describe(kind: Kind, major: int | None) -> Finding:
    if program := find(kind, major):
        version = ".".join(map(str, program.version))
        return Finding(kind.name, True, f"version {version}, {program.path}")
    if installer := conda.find_installer():
        how = f"from conda-forge with {Path(installer).name}, in {conda.programs_dir()}"
        return Finding(kind.name, True, f"not installed; `tierline up` will install it {how}")
    return Finding(kind.name, False, _advice(kind, major))


def _advice(kind: Kind, major: int | None) -> str:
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
    return (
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
