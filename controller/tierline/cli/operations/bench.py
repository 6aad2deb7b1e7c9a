"""`tierline bench`."""

import json
import subprocess
from typing import Any

import click
import yaml

from tierline.base.worker_commands import python_module, worker_command
from tierline.cli.display import print_json, print_rows
from tierline.cli.options import json_option
from tierline.config import environment
from tierline.engines.registry import ENGINES
from tierline.reports.columns import Column
from tierline.reports.figures import counted


@click.command()
@click.option("--tier", metavar="NAME", help="Only this llama.cpp or learned tier.")
@click.option("--model", metavar="MODEL", help="A hub name or a path, in place of the config.")
@json_option
def bench(tier: str | None, model: str | None, as_json: bool) -> None:
    """Time the local models here, and say how many threads to give them."""
    if model is None:
        argv = worker_command("bench", environment.find_config(), tier)
    elif tier is not None:
        raise click.UsageError("give --tier or --model, not both")
    elif not model.strip():
        raise click.UsageError("--model is empty; give a hub name or a path")
    else:
        argv = [*python_module("tierline_workers"), "bench", f"--model={model}"]
    done = subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode < 0:
        raise click.ClickException(
            f"the model's process was killed by signal {-done.returncode}; "
            "check that the model fits in memory"
        )
    if done.returncode:
        raise SystemExit(done.returncode)
    result = json.loads(done.stdout)
    if as_json:
        print_json(result)
    else:
        _print_runs(result["models"])
        _print_advice(result)
    if not all(run["had_own_cores"] for each in result["models"] for run in each["runs"]):
        click.echo("Model workers hold some of the cores; stop them for true figures.", err=True)


def _print_runs(models: list[dict[str, Any]]) -> None:
    rows = [
        run | {"name": each["tier"] or each["model"], "enough": each["knee_threads"]}
        for each in models
        for run in each["runs"]
    ]
    columns = (
        *(Column("name", "Tier" if models[0]["tier"] else "Model"), "threads"),
        *(Column("input_tokens", "Prompt tokens"), "prefill_tokens_per_s"),
        *("decode_tokens_per_s", "first_token_ms", "step_ms"),
        Column("enough", " ", "text", text=lambda r: "enough" * (r["threads"] == r["enough"])),
    )
    print_rows(rows, columns)


def _print_advice(result: dict[str, Any]) -> None:
    tiers = {}
    for each in result["models"]:
        named = {} if each["tier"] else {key: each[key] for key in ("engine", "model")}
        name = each["tier"] or ("learned" if ENGINES[each["engine"]].is_learned else "local")
        tiers[name] = named | {key: each[key] for key in ("threads", "instances")}
    cores, spare_cores = result["cores"], result["spare_cores"]
    click.echo(f"\nFor this machine's {counted(cores, 'usable core')}, set:\n")
    click.echo(yaml.safe_dump({"tiers": tiers}, sort_keys=False, allow_unicode=True), nl=False)
    if spare_cores < 0:
        click.echo(
            f"\nThat is {-spare_cores} too many; lower `instances`, or move a tier elsewhere."
        )
    elif spare_cores:
        click.echo(f"\nThat leaves {spare_cores} for the runner and Postgres, or more `instances`.")
