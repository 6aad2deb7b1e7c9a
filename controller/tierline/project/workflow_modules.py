"""Imports the modules that the config lists, and names the line at fault in one that fails."""

import importlib
import sys
import traceback
from pathlib import Path

from tierline.base.errors import ConfigError, TierlineError, one_line
from tierline.base.stray_calls import calling_as
from tierline.config.yaml_file import YamlFile
from tierline.workflows.definition import Workflow
from tierline.workflows.sdk_uploads import stop_sdk_uploads

_TIERLINE = Path(__file__).parent.parent


def import_workflows(file: YamlFile, folder: Path, index: int, module_name: str) -> list[Workflow]:
    """Those of the module at `index` in the file's list. Raises ConfigError."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    location = ("workflows", index)
    stop_sdk_uploads()
    try:
        with calling_as(None):
            module = importlib.import_module(module_name)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module_name}.".startswith(f"{missing}."):
            raise file.error(
                location,
                f"there is no module '{module_name}'; name a Python file "
                f"beside {file.path.name}, without `.py`",
            ) from None
        cause = (
            str(error) if isinstance(error, TierlineError) else f"{one_line(error)}; mend that line"
        )
        where = _line_at_fault(error, folder) or file.where(location)
        raise ConfigError(f"{where}: cannot load '{module_name}': {cause}") from None
    workflows = [value for value in vars(module).values() if isinstance(value, Workflow)]
    if not workflows:
        raise file.error(
            location,
            f"module '{module_name}' ({module.__file__}) has no workflow; "
            "decorate a function with @workflow, or rename a module that another one hides",
        )
    return workflows


def _line_at_fault(error: Exception, folder: Path) -> str | None:
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        is_library = "site-packages" in path.parts or path.is_relative_to(_TIERLINE)
        if path.is_relative_to(folder) and not is_library:
            return f"{path}:{frame.lineno}"
    return None
