"""The FinOps Foundation's validator, in a cached environment of its own: it needs NumPy 1."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

from tierline.base.errors import Unavailable
from tierline.local import conda
from tierline.local.children import Children
from tierline.local.logs import Log

VERSION = "2.2.1"
# The newest pyarrow does not load with NumPy 1.
_PINS = ["pyarrow==21.0.0", "duckdb==1.5.6", "polars==1.44.2", "pandas==2.3.3", "numpy==1.26.4"]
_FEATURES = ("USAGE_MEASUREMENT", "TAGGING", "SUB_ACCOUNT", "ACCOUNT_NAMING")


def validate(file, folder):
    """By rule, (PASS, FAIL or SKIPPED, violations); and the rules' definitions."""
    prefix = _installed(folder)
    [package] = prefix.glob("lib/python*/site-packages/focus_validator")
    # It looks for its list of currencies, and writes its log, in the working folder.
    (folder / package.name).symlink_to(package)
    argv = [prefix / "bin" / "python", "-I", "-m", "focus_validator.main", "--data-file", file]
    argv += ["--validate-version", "1.2", "--block-download", "--applicability-criteria"]
    printed = _run([*argv, ",".join(f"{name}_SUPPORTED" for name in _FEATURES)], folder)
    found = re.findall(r"^\S+ +(\S+): (PASS|FAIL|SKIPPED) +\(violations=(\d+)", printed, re.M)
    [rules] = package.glob("rules/model-1.2*.json")
    results = {rule: (result, int(count)) for rule, result, count in found}
    return results, json.loads(rules.read_text())["ModelRules"]


def _installed(folder):
    prefix = conda.programs_dir() / f"focus-validator-{VERSION}"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.with_name(f".{prefix.name}.lock")):
        python, complete = prefix / "bin" / "python", prefix / ".complete"
        if not (complete.exists() and python.exists()):
            _run([_python(folder), "-m", "venv", "--clear", prefix], folder)
            wanted = [f"focus-validator=={VERSION}", *_PINS]
            _run([python, "-m", "pip", "install", "--no-compile", *wanted], folder)
            complete.touch()
    return prefix


def _python(folder):
    # NumPy 1 has wheels up to Python 3.12; a later one has to compile it.
    if found := _existing("3.12"):
        return found
    reason = "there is no micromamba, mamba or conda to install one"
    if installer := conda.find_installer():
        children, log = Children(folder / "children.json"), Log(folder / "install.log")
        try:
            conda.install(installer, "python=3.12", "python-3.12", children, log, print)
            return conda.installed_bin_dirs("python-3.12")[0] / "python"
        except Unavailable as error:
            reason = str(error)
    later = next(filter(None, (_existing(f"3.{minor}") for minor in range(13, 20))), None)
    return later or pytest.skip(f"focus-validator needs Python 3.12 or later, and {reason}")


def _existing(version):
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    candidates = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    for python in filter(None, candidates):
        # A shim may stand for nothing, and Debian packages `ensurepip` apart.
        if subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0:
            return python
    return None


def _run(argv, folder):
    done = subprocess.run(argv, cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
