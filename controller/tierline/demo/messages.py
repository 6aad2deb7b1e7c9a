"""What the demo says before and after its run."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from tierline.config import environment
from tierline.demo.setup import EMBEDDING_MODEL, LOCAL_MODEL, STAND_IN_MODEL, PaidApi
from tierline.reports.figures import usd

_SETTINGS = (environment.CONFIG, environment.DATABASE_URL, environment.URL, "TIERLINE_KEY")


def introduction(paid: PaidApi | None) -> str:
    if paid:
        frontier = f"{paid.model} at {paid.base_url},"
        frontier_note = f"a PAID API, capped at {usd(str(paid.cap_usd))} a day"
    else:
        frontier = f"a stand-in: {STAND_IN_MODEL},"
        frontier_note = "behind an OpenAI-compatible server on loopback"
    return (
        "Support tickets go through Celery, Redis and three model tiers into Postgres.\n"
        f"  local     {LOCAL_MODEL} on llama.cpp\n"
        f"  learned   {EMBEDDING_MODEL}, and a classifier trained as it runs\n"
        f"  frontier  {frontier}\n"
        f"            {frontier_note}\n"
    )


def plan(paid: PaidApi | None, stream_limit: int) -> str:
    if not stream_limit:
        return "Two policies are compared. The learned tier's act is left out; --stream runs it.\n"
    cost = "Each of those may be one paid call, under the same cap.\n" if paid else ""
    return (
        "First two policies are compared. Then the learned tier tries to take a step over,\n"
        f"on a stream of up to {stream_limit} more tickets.\n{cost}"
    )


def caveats(paid: PaidApi | None) -> str:
    tiers = (
        "The prices of the local and learned tiers are examples."
        if paid
        else "The frontier tier is a small stand-in, and the prices are examples."
    )
    return (
        f"{tiers}\nThe tickets and their labels are made up. Every figure is measured in this run."
    )


def settings_in_the_way() -> list[str]:
    """The variables that would point a command at another installation."""
    return [name for name in _SETTINGS if os.environ.get(name)]


def next_steps(folder: Path, task_id: str, to_unset: list[str], tenant: str | None) -> str:
    """`tenant` is the stream's, if there was one."""
    tierline, where = _program(), shlex.quote(str(folder))
    unset = f"  unset {' '.join(to_unset)}\n" if to_unset else ""
    floor = (
        f"  {tierline} policy apply learned.yaml\n  {tierline} policy status --tenant {tenant}\n"
        if tenant
        else ""
    )
    return (
        "To go on, start the services and the dashboard again, with this run's data:\n"
        f"  {tierline} demo --dir {where} --serve\n"
        "Once they are up, in another terminal:\n"
        f"{unset}"
        f"  cd {where}\n"
        f"  {tierline} show {task_id}\n"
        f"  {tierline} report\n"
        f"""  {tierline} submit support '{{"text": "Where is my order 4417?"}}' --wait\n"""
        f"{floor}"
        "Then stop them, edit tiered.yaml, learned.yaml or support.py there, and compare again:\n"
        f"  {tierline} demo --dir {where}\n"
        "`tierline init` starts a project of your own."
    )


def _program() -> str:
    """How a shell reaches this installation."""
    script = Path(sys.executable).with_name("tierline")
    if not script.exists():
        return shlex.join([sys.executable, "-m", "tierline"])
    on_path = shutil.which("tierline")
    return "tierline" if on_path and script.samefile(on_path) else shlex.quote(str(script))
