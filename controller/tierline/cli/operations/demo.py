"""`tierline demo`."""

import os
from pathlib import Path

import click

from tierline.base.errors import ConfigError
from tierline.local.signals import stop_on_signals

_STREAM = 150


@click.command()
@click.option(
    "--dir",
    "folder",
    type=click.Path(path_type=Path),
    default="tierline-demo",
    show_default=True,
    help="Where the demo's project is written.",
)
@click.option(
    "--tickets",
    type=click.IntRange(min=1),
    metavar="N",
    help="Compare the policies on only the first N.",
)
@click.option(
    "--stream",
    type=click.IntRange(0, 1000),
    metavar="N",
    help=f"The most tickets for the learned tier.  [default: {_STREAM}, or 0 with --tickets]",
)
@click.option("--serve", is_flag=True, help="Run no tickets; keep the services up until Ctrl-C.")
@click.option("--paid-model", metavar="NAME", help="Use this model of a paid API as the frontier.")
@click.option(
    "--price",
    nargs=2,
    type=click.FloatRange(min=0),
    metavar="IN OUT",
    help="The paid model's dollars per million input and output tokens.",
)
@click.option(
    "--base-url",
    default="https://api.openai.com/v1",
    show_default=True,
    metavar="URL",
    help="The paid API's address.",
)
@click.option(
    "--api-key-env",
    default="OPENAI_API_KEY",
    show_default=True,
    metavar="NAME",
    help="The variable that holds the paid API's key.",
)
@click.option(
    "--cap-usd",
    type=click.FloatRange(min=0),
    default=0.5,
    show_default=True,
    metavar="USD",
    help="The most that the demo may spend on the paid API in a day.",
)
def demo(
    folder: Path,
    tickets: int | None,
    stream: int | None,
    serve: bool,
    paid_model: str | None,
    price: tuple[float, float] | None,
    base_url: str,
    api_key_env: str,
    cap_usd: float,
) -> None:
    """Compare two policies on sample support tickets, then watch a learned tier take over.

    One policy is all-frontier, the other tiered. It calls a paid API only with --paid-model.
    """
    if (paid_model is None) != (price is None):
        raise ConfigError("--paid-model and --price go together, so that the cap is in real money")
    if paid_model is not None and not paid_model.strip():
        raise ConfigError("--paid-model is empty; give a model's name")
    if paid_model and not os.environ.get(api_key_env, "").strip():
        # Not repeated, in case the key itself was given as the name.
        variable = api_key_env if api_key_env.isupper() else "the variable in --api-key-env"
        raise ConfigError(f"{variable} is not set; export the API's key in it")
    if stream is None:
        stream = 0 if tickets else _STREAM
    with stop_on_signals() as signals:
        # These take a second, in which a stop signal must already be an orderly stop.
        from tierline.demo.run import run_demo, serve_demo
        from tierline.demo.setup import PaidApi

        paid = (
            PaidApi(paid_model, price, base_url, api_key_env, cap_usd)
            if paid_model and price
            else None
        )
        if serve:
            serve_demo(folder, paid)
        else:
            run_demo(folder, paid, tickets, stream)
    if signals and not serve:
        raise SystemExit(128 + signals[0])
