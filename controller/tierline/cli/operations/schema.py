"""`tierline schema`."""

import click

from tierline.cli.display import print_json
from tierline.project.schemas import json_schema


@click.command()
@click.argument("file", type=click.Choice(["config", "policy"]))
def schema(file: str) -> None:
    """Print the JSON Schema of tierline.yaml or of a policy."""
    print_json(json_schema(file))
