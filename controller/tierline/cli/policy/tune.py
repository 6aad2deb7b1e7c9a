"""`tierline policy tune`."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import click

from tierline.base.durations import to_seconds
from tierline.base.errors import InvalidRequest
from tierline.cli.display import print_json
from tierline.cli.options import json_option
from tierline.cli.policy.replay import history_options, read_history
from tierline.cli.policy.replay_view import print_tuning
from tierline.files.exports.output import STDOUT, opened
from tierline.project.policy_sources import PolicySources
from tierline.project.policy_text import as_yaml
from tierline.reports.figures import read_share
from tierline.tuning.results import tune_policy
from tierline_policies.routing.quality import MEASURES, Floor


@click.command()
@click.argument("file", required=False)
@click.option("--min-accuracy", metavar="SHARE", help="Against unbiased labels.")
@click.option("--max-loss", metavar="SHARE", help="Below the strong tier's accuracy.")
@click.option("--min-agreement", metavar="SHARE", help="With the strong tier.")
@click.option("--p95", metavar="TIME", help="A task's latency budget, such as 2s.")
@click.option("--strong", metavar="TIER", help="[default: the baseline tier, else the dearest]")
@click.option("--step", metavar="NAME", help="Tune only this step.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE")
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
@history_options
@json_option
def tune(file: str | None, output: Path | None, force: bool, as_json: bool, **flags: Any) -> None:
    """Find the cheapest policy that meets a quality floor, as a diff to review.

    It starts from FILE, or else from the version in force, and applies nothing. The exit status
    is 1 if no policy is shown to meet the floor and the budget.
    """
    floor, p95_ms = _floor(flags), _milliseconds(flags["p95"])
    if output == STDOUT:
        raise InvalidRequest("the report goes to standard output; give -o a file's name")
    if output and output.exists() and not force:
        raise InvalidRequest(f"{output} exists; give another -o, or add --force to replace it")
    sources = PolicySources()
    project = sources.project
    start = sources.file(file).policy if file else sources.stored(None).policy
    history = partial(read_history, project.config, flags)
    tuned, result = tune_policy(project, start, history, floor, p95_ms, flags)
    result["written"] = str(output) if tuned and output else None
    if tuned and output:
        with opened(output) as written:
            written.write(as_yaml(tuned).encode())
    (print_json if as_json else print_tuning)(result)
    if result["verdict"] not in ("changed", "already_best"):
        raise SystemExit(1)


def _floor(flags: dict[str, Any]) -> Floor:
    given = {name: flags[name] for name in MEASURES if flags[name] is not None}
    if len(given) != 1:
        raise InvalidRequest("give exactly one of --min-accuracy, --max-loss and --min-agreement")
    [(name, written)] = given.items()
    if not 0 < (level := read_share(written)) < 1:
        flag = f"--{name.replace('_', '-')}"
        refusal = click.UsageError if math.isnan(level) else InvalidRequest
        raise refusal(f"{flag} {written} is not between 0 and 1; write 90% as 0.9")
    return Floor.model_validate({name: level})


def _milliseconds(text: str | None) -> float | None:
    try:
        return None if text is None else to_seconds(text) * 1000
    except ValueError as error:
        raise InvalidRequest(f"--p95: {error}") from None
