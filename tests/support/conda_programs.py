"""Programs that only the tests need, from conda-forge, kept in Tierline's cache."""

import platform
import shutil

import pytest

from tierline.base.errors import Unavailable
from tierline.local import conda
from tierline.local.children import Children
from tierline.local.logs import Log


def conda_program(name, scratch):
    """The program of the package of that name, else the machine's own. Skips if there is none."""
    if why_not := _install(name, scratch):
        return shutil.which(name) or pytest.skip(f"{name} is not on the PATH, and {why_not}")
    return conda.installed_bin_dirs(name)[0] / name


def _install(name, scratch):
    if conda.installed_bin_dirs(name):
        return None
    if not (installer := conda.find_installer()):
        return "installing it needs micromamba, mamba or conda"
    children = Children(scratch / "children.json")
    try:
        conda.install(installer, name, name, children, Log(scratch / "install.log"), print)
    except Unavailable as error:
        # conda-forge has these builds, so a skip would hide a fault.
        if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
            raise
        return str(error)
    finally:
        children.end_all(grace_s=2)
    return None
