"""`tierline policy check`, which `apply` and `canary start` also do."""

from dataclasses import asdict

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.display import print_json, say
from tierline.cli.options import json_option
from tierline.project.policy_sources import PolicySources
from tierline_policies.routing.policy import Policy


@click.command()
@click.argument("file", required=False)
@json_option
def check(file: str | None, as_json: bool) -> None:
    """Find dead rules, misspelt names, steps with no route and answers that nothing checks.

    FILE is the config's policy unless given. The exit status is 1 if it finds more than notes.
    """
    sources = PolicySources()
    source = sources.file(file)
    found = sources.problems(source)
    problems = [problem for problem in found if not problem.is_note]
    if as_json:
        notes = [asdict(problem) for problem in found if problem.is_note]
        result = {"version": source.policy.version, "problems": [*map(asdict, problems)]}
        print_json(result | {"notes": notes} if notes else result)
    else:
        for problem in found:
            say(problem, err=problem.is_note)
        if not problems:
            click.echo(f"{source.policy.version}: no problems found")
    if problems:
        raise SystemExit(1)


def checked(sources: PolicySources, name: str | None, refusal: str, *, force: bool) -> Policy:
    """Prints what the check finds and, unless forced, raises InvalidRequest on a fault."""
    source = sources.file(name)
    problems = sources.problems(source)
    for problem in problems:
        say(problem, err=True)
    if any(problem.is_fault for problem in problems) and not force:
        raise InvalidRequest(f"{refusal}; mend the above, or add --force")
    return source.policy
