"""Checks each tier for `tierline doctor`, without downloading a model or paying for a call."""

import json

from tierline.base.errors import ConfigError, one_line
from tierline.project.project import Project
from tierline.wire.model import EngineError
from tierline_workers.convert.files import check_model
from tierline_workers.llama.params import parse_params


def print_findings(project: Project) -> None:
    """A JSON line for each tier: [name, whether it is fine, what was found]."""
    for name, tier in project.config.tiers.items():
        check = _check_local if tier.has_workers else _check_remote
        try:
            print(json.dumps([name, True, check(project, name)]))
        except ConfigError as error:
            print(json.dumps([name, False, str(error)]))


def _check_local(project: Project, name: str) -> str:
    tier = project.config.tiers[name]
    try:
        import llama_cpp  # noqa: F401
    except Exception as error:
        raise ConfigError(
            f"llama-cpp-python does not load ({one_line(error)}); install it again"
        ) from None
    try:
        parse_params(tier.params)
        return f"{tier.model}: {check_model(tier.model, base_dir=project.folder)}"
    except ConfigError as error:
        raise project.file.error(["tiers", name], str(error)) from None


def _check_remote(project: Project, name: str) -> str:
    tier = project.config.remote_tiers[name]
    try:
        tier.check(project.secrets.credentials(name))
    except EngineError as error:
        key = "base_url"
        problem = f"cannot reach {tier.provider} ({error}); start it, or check `base_url`"
        if error.code == "unauthorised":
            key = "api_key_env"
            problem = f"{tier.provider} refuses the key; name a valid one in `api_key_env`"
        raise project.file.error(["tiers", name, key], problem) from None
    return f"{tier.model}: {tier.provider} answers"
