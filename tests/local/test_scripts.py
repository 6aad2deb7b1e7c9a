"""The install scripts' slow or privileged steps, against stubs for pip and apt."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
# Logs its arguments; as `pip wheel` it writes a wheel, and as `pip install` it installs one.
PYTHON = """#!/bin/sh
echo "$*" >> "$HOME/calls"
case "$*" in
  *"import llama_cpp"*) cat "$HOME/installed" ;;
  *"pip wheel"*)
    [ -z "$BROKEN" ] || { echo "cc1plus: out of memory"; exit 1; }
    for word in $CMAKE_ARGS; do case $word in *_INCLUDE=*) cat "${word#*=}" || exit ;; esac; done
    while [ "$1" != --wheel-dir ]; do shift; done
    touch "$2/llama.whl" ;;
  *.whl) sed -n 's/^llama-cpp-python==//p' constraints.txt > "$HOME/installed" ;;
esac
"""
PRELUDE = """
set -euo pipefail
source scripts/lib/system.sh
source scripts/lib/llama.sh
python=$HOME/python
pip_install() { "$python" -m pip install "$@"; }
ensure_compiler() { :; }
"""


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "my home"
    shutil.copytree(CHECKOUT / "scripts", home / "checkout" / "scripts")
    shutil.copy(CHECKOUT / "constraints.txt", home / "checkout")
    (home / "python").write_text(PYTHON)
    (home / "python").chmod(0o755)
    return home


def bash(home, script, **env):
    env = {"PATH": os.environ["PATH"], "HOME": str(home), **env}
    argv = ["bash", "-c", PRELUDE + script]
    return subprocess.run(argv, cwd=home / "checkout", env=env, capture_output=True, text=True)


def test_llama_is_compiled_once_for_each_set_of_flags(home):
    def compiles_so_far(**env):
        (home / "installed").unlink(missing_ok=True)
        result = bash(home, "ensure_llama", **env)
        assert result.returncode == 0, result.stderr
        return (home / "calls").read_text().count("pip wheel")

    assert compiles_so_far() == 1
    (log,) = home.glob(".cache/tierline/wheels/*/build.log")
    assert "set(LLAMA_BUILD_COMMON OFF)" in log.read_text()
    assert compiles_so_far() == 1
    assert compiles_so_far(CMAKE_ARGS="-DGGML_NATIVE=OFF") == 2


def test_a_failed_compile_shows_why_and_caches_nothing(home):
    result = bash(home, "ensure_llama", BROKEN="1")
    assert result.returncode == 1
    assert "out of memory" in result.stderr
    assert result.stderr.endswith("build.log\n")
    assert not list(home.rglob("*.whl"))


def test_without_sudo_the_command_for_root_is_printed(home):
    script = "id() { echo 1000; }; has() { [[ $1 == dnf ]]; }; install_system postgres git"
    result = bash(home, script)
    assert result.returncode == 1
    assert result.stderr.endswith("as root, run: dnf install postgresql-server git\n")


def test_apt_installs_only_what_was_asked_for(home):
    script = 'has() { :; }; as_root() { echo "ran $*"; }; install_system compiler'
    commands = [line for line in bash(home, script).stderr.splitlines() if line.startswith("ran")]
    assert commands[0] == "ran apt-get update -qq"
    assert commands[-1].endswith("--no-install-recommends build-essential python3-dev")
