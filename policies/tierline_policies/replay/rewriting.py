"""Gives steps rules of their own, and leaves the rest of a policy as it is."""

from collections.abc import Mapping

from tierline_policies.lint.analysis import analyse
from tierline_policies.lint.surroundings import Surroundings
from tierline_policies.replay.floors import Cell
from tierline_policies.routing.policy import Policy, Rule


def rewritten(policy: Policy, changes: Mapping[Cell, Rule], around: Surroundings) -> Policy:
    rules = []
    for number, old in enumerate(policy.rules, start=1):
        for (its_number, key), rule in changes.items():
            if its_number == number:
                names = {"step": [key.step]}
                if len(around.workflows) > 1:
                    names["workflow"] = [key.workflow]
                update: dict[str, object] = {"when": rule.when.model_copy(update=names)}
                if not (rule.floor or rule.gate):
                    update["compare"] = None
                rules.append(rule.model_copy(update=update))
        rules.append(old)
    longer = policy.model_copy(update={"rules": rules})
    dead = {found.location[1] for found in analyse(longer, around) if found.kind == "never_matches"}
    alive = [rule.model_dump(mode="json", exclude_defaults=True) for rule in rules]
    alive = [rule for index, rule in enumerate(alive) if index not in dead]
    return Policy.model_validate(policy.body() | {"rules": alive})
