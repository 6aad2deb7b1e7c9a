"""`tierline policy replay`, and the options that it shares with `tune`."""

import math
from collections import defaultdict
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.display import print_json
from tierline.cli.options import json_option, together
from tierline.cli.policy.replay_view import print_replay
from tierline.cli.reading import read_only_database
from tierline.cli.selection_options import period_options, read_selection
from tierline.config.model import Config
from tierline.project.policy_sources import PolicySources
from tierline.reports.selection import GROUP
from tierline.tuning.history import load_history
from tierline.tuning.results import replay_policy
from tierline_policies.replay.history import History

history_options = together(
    period_options,
    *(click.option(f"--{name.replace('_', '-')}", metavar="NAME") for name in GROUP),
    click.option(
        "--rework-usd",
        type=click.FloatRange(0, 10**9),
        metavar="USD",
        help="What a wrong answer costs to put right.  [default: as history shows]",
    ),
    click.option(
        "--max-tasks",
        type=click.IntRange(100, 100_000),
        default=10_000,
        show_default=True,
        metavar="N",
        help="With more tasks, take a random sample.",
    ),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**31 - 1),
        default=0,
        metavar="N",
        help="Of the sample and the intervals.  [default: 0]",
    ),
)


def read_history(config: Config, flags: dict[str, Any]) -> History:
    if math.isnan(flags["rework_usd"] or 0):
        raise InvalidRequest("--rework-usd is not a number; give an amount, such as 2.50")
    selection = read_selection(defaultdict(lambda: None, flags))
    with read_only_database() as database:
        return load_history(
            database, config, selection, most_tasks=flags["max_tasks"], seed=flags["seed"]
        )


@click.command()
@click.argument("file")
@history_options
@json_option
def replay(file: str, as_json: bool, **flags: Any) -> None:
    """What FILE would have cost on stored tasks, beside what they did. No model is called."""
    sources = PolicySources()
    policy = sources.file(file).policy
    history = read_history(sources.project.config, flags)
    result = replay_policy(history, policy, flags["seed"], flags["rework_usd"])
    (print_json if as_json else print_replay)(result)
