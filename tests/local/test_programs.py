"""Finding and installing server programs, on a machine made to look bare."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tierline.base.errors import ConfigError, Unavailable
from tierline.local import programs
from tierline.local.children import Children
from tierline.local.logs import Log
from tierline.local.servers import PrivateServers

INSTALLER = """
PATH=/usr/bin:/bin
echo "$@" >> "$0.calls"
mkdir -p "$4/bin"
printf '#!/bin/sh\\necho Redis server v=8.0.1\\n' > "$4/bin/redis-server"
chmod 700 "$4/bin/redis-server"
if [ -e "$0.offline" ]; then echo "critical no route to the channel"; exit 1; fi
"""


@pytest.fixture
def machine(monkeypatch):
    """A folder that is the whole PATH. Not `tmp_path`: root skips programs in closed folders."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name).resolve()
        folder.chmod(0o755)
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.setenv("TIERLINE_CACHE", str(folder / "cache"))
        monkeypatch.delenv("MAMBA_EXE", raising=False)
        monkeypatch.delenv("CONDA_EXE", raising=False)
        monkeypatch.setattr(programs, "SYSTEM_BIN_DIRS", ())
        yield folder


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.parent.chmod(0o755)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def postgres_in(folder, version):
    script(folder / "initdb", "")
    return script(folder / "postgres", f"echo 'postgres (PostgreSQL) {version}'")


def obtain_redis(work_dir):
    work_dir.mkdir(exist_ok=True)
    children, log = Children(work_dir / "record"), Log(work_dir / "install.log")
    return programs.obtain(programs.REDIS, None, children, log, print)


@pytest.mark.parametrize(
    ("platform", "line"), [("linux", "apt install postgresql`"), ("darwin", "brew install postg")]
)
def test_with_no_installer_the_error_gives_the_command(machine, monkeypatch, platform, line):
    monkeypatch.setattr(programs.sys, "platform", platform)
    with pytest.raises(ConfigError, match=line):
        programs.describe(programs.POSTGRES)


def test_a_start_with_no_installer_fails_in_one_line(machine, state_dir):
    with pytest.raises(ConfigError, match=r"^Redis 6.2 or later is not installed; run `.*redis.*$"):
        PrivateServers(state_dir, postgres=False).__enter__()


def test_old_versions_count_as_not_installed(machine):
    postgres_in(machine, "13.9")
    script(machine / "redis-server", "echo Redis server v=6.0.16 sha=0")
    assert programs.find(programs.POSTGRES) is None
    assert programs.find(programs.REDIS) is None
    valkey = script(machine / "valkey-server", "echo Valkey server v=8.1.0 sha=0")
    assert programs.find(programs.REDIS) == valkey


def test_the_newest_postgres_is_used_unless_the_data_needs_another(machine, monkeypatch):
    monkeypatch.setattr(programs, "SYSTEM_BIN_DIRS", [f"{machine.relative_to('/')}/pg-*"])
    paths = {major: postgres_in(machine / f"pg-{major}", f"{major}.2") for major in (15, 17)}
    assert programs.find(programs.POSTGRES) == paths[17]
    assert programs.find(programs.POSTGRES, major=15) == paths[15]
    assert programs.find(programs.POSTGRES, major=16) is None


def test_a_link_to_postgres_is_followed_to_its_tools(machine):
    real = postgres_in(machine / "lib", "16.1")
    (machine / "postgres").symlink_to(real)
    assert programs.find(programs.POSTGRES) == real


def test_describing_installs_nothing(machine):
    installer = script(machine / "mamba", INSTALLER)
    for kind in (programs.POSTGRES, programs.REDIS):
        assert "with mamba" in programs.describe(kind)
    assert list(machine.iterdir()) == [installer]


def test_projects_that_start_together_install_once_from_conda_forge_only(machine, tmp_path):
    script(machine / "micromamba", INSTALLER)
    with ThreadPoolExecutor() as pool:
        (program,) = set(pool.map(obtain_redis, [tmp_path / "a", tmp_path / "b"]))
    (call,) = (machine / "micromamba.calls").read_text().splitlines()
    assert call.endswith("--override-channels --channel conda-forge redis-server>=6.2")
    assert program.stat().st_mode & 0o777 == 0o755


def test_a_failed_install_is_reported_and_never_used(machine, tmp_path):
    script(machine / "conda", INSTALLER)
    (machine / "conda.offline").touch()
    with pytest.raises(Unavailable, match=r"no route to the channel.*install\.log$"):
        obtain_redis(tmp_path)
    assert programs.find(programs.REDIS) is None
    (machine / "conda.offline").unlink()
    program = obtain_redis(tmp_path)
    assert programs.describe(programs.REDIS) == f"version 8.0.1, {program}"
