"""Policies as YAML, in one layout, so that a diff shows changes of meaning only."""

import difflib
import math
from typing import Any

import yaml

from tierline_policies.routing.policy import Policy


def as_yaml(policy: Policy) -> str:
    body = policy.body()
    rules = body.pop("rules")
    lines = [*_lines(body), "rules:"]
    for rule in rules:
        first, *rest = _lines(rule)
        lines += [f"  - {first}", *(f"    {line}" for line in rest)]
    return "\n".join(lines) + "\n"


def diff_lines(old: Policy, new: Policy, old_label: str, new_label: str) -> list[str]:
    before, after = as_yaml(old).splitlines(), as_yaml(new).splitlines()
    return list(difflib.unified_diff(before, after, old_label, new_label, lineterm=""))


def _lines(fields: dict[str, Any]) -> list[str]:
    return [_line(key, value) for key, value in fields.items()]


def _line(key: str, value: Any) -> str:
    # Postgres does not keep the order of keys, so they are sorted.
    flow = yaml.safe_dump({key: value}, default_flow_style=True, width=math.inf, allow_unicode=True)
    return flow.strip()[1:-1]
