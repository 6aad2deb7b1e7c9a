"""`tierline policy explain`."""

from typing import Any
from uuid import UUID

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.display import print_json, say
from tierline.cli.options import json_option
from tierline.project.policy_sources import PolicySources
from tierline.reports.decisions import given_case, past_cases
from tierline.retention.expiry import content_gone


@click.command()
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--task", metavar="ID", help="Explain this task's model steps, as they were decided.")
@click.option("--step", metavar="PATH", help="Only this step of the task.")
@click.option("--policy", "name", metavar="POLICY", help="Ask this version or file instead.")
@json_option
def explain(
    pairs: tuple[str, ...], task: str | None, step: str | None, name: str | None, as_json: bool
) -> None:
    """Say which rule fires, and why each other rule and tier is passed over.

    Give facts, as in `step=classify input_tokens=900 queue_depth.local=3`, or a past task.
    """
    if task and pairs:
        raise InvalidRequest("a past step has its own facts; give --task or KEY=VALUE, not both")
    if step and not task:
        raise InvalidRequest(f"--step picks a step of a --task; as a fact, write step={step}")
    sources = PolicySources()
    cases = past_cases(sources, task, step, name) if task else [given_case(sources, pairs, name)]
    if task and (gone := content_gone(sources.database, UUID(task))):
        note = (
            f"the task's content is gone ({gone['why']} on {gone['at'][:10]}), "
            "and with it what was wrong with each answer."
        )
        cases = [case | {"notes": [*case["notes"], note]} for case in cases]
    if as_json:
        print_json(cases if task else cases[0])
        return
    say("\n\n".join("\n".join(_lines(case)) for case in cases))


def _lines(case: dict[str, Any]) -> list[str]:
    subject = f"Step {case['step']}, under" if "step" in case else "Under"
    lines = [f"{subject} {case['version']}:"]
    lines += [f"  not rule {miss['rule']}: {miss['reason']}" for miss in case["earlier_rules"]]
    lines += [f"  {case['reason']}"]
    lines += ["Tiers:" if case["route"] else "Tiers (none is usable, so the step fails):"]
    lines += [f"  {tier}: {part}" for tier, part in case["tiers"].items()]
    if case.get("attempts"):
        lines.append(f"Attempts, under {case['ran_under']}:")
        for attempt in case["attempts"]:
            problem = f" ({attempt['problem']})" if attempt["problem"] else ""
            lines.append(
                f"  {attempt['tier']}, for {attempt['reason']} -> {attempt['state']}{problem}"
            )
    return lines + [f"Note: {note}" for note in case["notes"]]
