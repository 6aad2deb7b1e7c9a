"""Checks a policy before it runs. Every finding is proved, so none is a false alarm."""

import difflib
from collections.abc import Iterator

from tierline_policies.lint.findings import Finding, name_rules
from tierline_policies.lint.given_facts import write_pairs
from tierline_policies.lint.reach import Reach
from tierline_policies.lint.space import SCALES, Space, named_conditions
from tierline_policies.lint.stranding import stranded_steps
from tierline_policies.lint.surroundings import Surroundings
from tierline_policies.routing.policy import Policy


def analyse(policy: Policy, around: Surroundings) -> list[Finding]:
    """The policy names no tier but those of `around`."""
    reach = Reach(policy, around)
    return [
        *_unknown_names(policy, around),
        *_dead_rules(policy),
        *_uncovered_steps(policy, reach),
        *stranded_steps(policy, around, reach),
    ]


def _unknown_names(policy: Policy, around: Surroundings) -> Iterator[Finding]:
    for index, rule in enumerate(policy.rules):
        for fact, known, fault in (
            ("workflow", list(around.workflows), "is not among the project's workflows"),
            ("data_class", list(around.data_class_bars), "is not under `residency`"),
        ):
            for position, name in enumerate(getattr(rule.when, fact) or []):
                if name not in known:
                    close = difflib.get_close_matches(name, known, n=1)
                    fix = f"did you mean '{close[0]}'?" if close else "add it, or remove it here"
                    message = f"{fact.replace('_', ' ')} '{name}' {fault}; {fix}"
                    yield Finding("unknown_name", ("rules", index, "when", fact, position), message)


def _dead_rules(policy: Policy) -> Iterator[Finding]:
    # Any name counts as possible here: a last rule for workflows yet to be written is no mistake.
    space = Space(rule.when for rule in policy.rules)
    boxes = [space.box(rule.when) for rule in policy.rules]
    for index, (rule, box) in enumerate(zip(policy.rules, boxes, strict=True)):
        never = f"{name_rules([index])} can never match"
        if name := next((name for name, mask in box.items() if not mask), None):
            fact = name.partition(".")[0]
            why = f"{name} is never {named_conditions(rule.when)[name]}; it is {SCALES[fact]}"
            yield Finding("never_matches", ("rules", index, "when", fact), f"{never}: {why}")
        elif earlier := space.search([box], boxes[:index]).covered_by:
            takes = "takes" if len(earlier) == 1 else "together take"
            why = f"{name_rules(earlier)} {takes} all its steps; move it up or remove it"
            yield Finding("never_matches", ("rules", index), f"{never}: {why}")


def _uncovered_steps(policy: Policy, reach: Reach) -> Iterator[Finding]:
    if (example := reach.example(None)) is not None:
        steps = f"a step with {write_pairs(example)}" if example else "any step"
        message = f"no rule covers {steps}; end the policy with a rule without `when`"
        yield Finding("uncovered", ("rules", len(policy.rules) - 1), message, example)
