"""Options that several commands share."""

import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from tierline.config import environment

DEFAULT_PORT = 8420

_Command = TypeVar("_Command", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    """One decorator for several options, which --help lists in this order."""

    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def read_share(written: str) -> float:
    """10% or 0.1; NaN for anything else."""
    try:
        return float(f"{written[:-1]}e-2" if written.endswith("%") else written)
    except ValueError:
        return math.nan


def _remember_config(context: click.Context, parameter: click.Parameter, path: str | None) -> None:
    # Through the environment, so that the client and child processes find it too.
    if path is not None:
        os.environ[environment.CONFIG] = path


config_option = click.option(
    "--config",
    metavar="FILE",
    expose_value=False,
    callback=_remember_config,
    help="The config file.  [default: $TIERLINE_CONFIG, else tierline.yaml]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
port_option = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    default=DEFAULT_PORT,
    show_default=True,
    help="The API's port.",
)
