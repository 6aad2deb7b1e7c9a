"""`tierline schema`."""

import json

import click

from tierline.project.schemas import json_schema


@click.command()
@click.argument("file", type=click.Choice(["config", "policy"]))
def schema(file: str) -> None:
    """Print the JSON Schema of tierline.yaml or of a policy."""
    click.echo(json.dumps(json_schema(file), indent=2))
