"""`tierline schema`."""

import json

import click


@click.command()
@click.argument("file", type=click.Choice(["config", "policy"]))
def schema(file: str) -> None:
    """Print the JSON Schema of tierline.yaml or of a policy."""
    from tierline.config.schemas import json_schema

    click.echo(json.dumps(json_schema(file), indent=2))
