"""`tierline bench`."""

import json
import subprocess
from typing import Any

import click
import yaml

from tierline.base.terminal import print_table
from tierline.base.worker_commands import python_module, worker_command
from tierline.cli.options import config_option, json_option
from tierline.config import environment


@click.command()
@config_option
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
        click.echo(json.dumps(result, indent=2))
    else:
        _print_runs(result["models"])
        _print_advice(result)
    if not all(run["had_own_cores"] for each in result["models"] for run in each["runs"]):
        click.echo("Model workers hold some of the cores; stop them for true figures.", err=True)


def _print_runs(models: list[dict[str, Any]]) -> None:
    figures = {
        ">Prompt tokens": "input_tokens",
        ">Prefill tokens/s": "prefill_tokens_per_s",
        ">Decode tokens/s": "decode_tokens_per_s",
        ">First token ms": "first_token_ms",
        ">Step ms": "step_ms",
    }
    rows = [
        [
            each["tier"] or each["model"],
            run["threads"],
            *("-" if run[key] is None else f"{run[key]:,}" for key in figures.values()),
            "knee" if run["threads"] == each["knee_threads"] else "",
        ]
        for each in models
        for run in each["runs"]
    ]
    print_table(["Tier" if models[0]["tier"] else "Model", ">Threads", *figures, ""], rows)


def _print_advice(result: dict[str, Any]) -> None:
    from tierline.engines.registry import ENGINES

    tiers = {}
    for each in result["models"]:
        named = {} if each["tier"] else {key: each[key] for key in ("engine", "model")}
        name = each["tier"] or ("learned" if ENGINES[each["engine"]].is_learned else "local")
        tiers[name] = named | {key: each[key] for key in ("threads", "instances")}
    cores, spare_cores = result["cores"], result["spare_cores"]
    click.echo(f"\nFor this machine's {cores} usable core{'s' * (cores > 1)}, set:\n")
    click.echo(yaml.safe_dump({"tiers": tiers}, sort_keys=False, allow_unicode=True), nl=False)
    if spare_cores < 0:
        click.echo(
            f"\nThat is {-spare_cores} too many; lower `instances`, or move a tier elsewhere."
        )
    elif spare_cores:
        click.echo(f"\nThat leaves {spare_cores} for the runner and Postgres, or more `instances`.")
