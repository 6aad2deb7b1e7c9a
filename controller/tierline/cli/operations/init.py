"""`tierline init`."""

import shlex
from importlib.resources import files
from pathlib import Path

import click

from tierline.base.errors import ConfigError

_ANSWER = "tierline answer ID --approve --minutes 2"
_COMMANDS_TO_TRY = {
    "triage": ["tierline submit triage --file tickets.csv --wait"],
    "support": [
        'task=$(tierline submit support "$(cat ticket.json)")',
        'tierline signal $task customer_reply --text "It leaks. I want a refund."',
        "tierline questions",
        _ANSWER,
        "tierline show $task",
    ],
    "contract": [
        'task=$(tierline submit contract "$(cat contract.json)")',
        "tierline questions",
        _ANSWER,
        "tierline show $task",
    ],
    "lead": ["tierline submit lead --file leads.csv --wait"],
}
_SET_UP = {"lead": ['pip install "pydantic-ai-slim[openai]"']}


@click.command()
@click.argument("folder", type=click.Path(path_type=Path), default=".")
@click.option(
    "--template",
    type=click.Choice(list(_COMMANDS_TO_TRY)),
    default="triage",
    show_default=True,
    help="triage sorts tickets, support waits for a customer and a person, contract reviews "
    "40 clauses at once, and lead runs a pydantic-ai agent.",
)
def init(folder: Path, template: str) -> None:
    """Write a project that runs as it is, with no key."""
    found = {
        file.name: file.read_bytes().replace(b"TEMPLATE_NAME", template.encode())
        for part in ("common", template)
        for file in (files("tierline") / "templates" / part).iterdir()
        if file.is_file()
    }
    contents = dict(sorted(found.items()))
    if taken := [name for name in contents if (folder / name).exists()]:
        raise ConfigError(
            f"{folder / taken[0]} is already there; give a new folder, as in `tierline init desk`"
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}; give another") from None
    click.echo(f"Wrote {', '.join(contents)}. Next:\n")
    enter = [] if folder == Path() else [f"cd {shlex.quote(str(folder))}"]
    _echo_commands([*enter, *_SET_UP.get(template, []), "tierline up"])
    click.echo("\nand, in another terminal in that folder:\n")
    _echo_commands([*_COMMANDS_TO_TRY[template], "tierline report"])
    if _ANSWER in _COMMANDS_TO_TRY[template]:
        click.echo("\n`tierline questions` lists each ID once the model has written its draft.")


def _echo_commands(commands: list[str]) -> None:
    click.echo("\n".join(f"  {command}" for command in commands))
