"""Who may do what: a key's role gives its rights, and its tenant confines them."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

from tierline.base.errors import Forbidden

Role = Literal["submit", "finance", "engineer", "admin"]


class Right(Enum):
    READ_TASKS = "read tasks"
    RUN_TASKS = "submit or steer tasks"
    RAISE_BUDGETS = "raise a task's budget above its workflow's"
    SEND_TRACES = "send traces"
    RECORD_OUTCOMES = "record outcomes"
    READ_COSTS = "read costs"
    READ_ROUTING = "read routing and latency"
    PLAN = "plan capacity"
    READ_METRICS = "read metrics"
    READ_POLICIES = "read policies"
    CHANGE_POLICIES = "change policies"
    ERASE = "erase content"


_OF_PRODUCT_TEAMS = {Right.READ_TASKS, Right.RUN_TASKS, Right.SEND_TRACES, Right.RECORD_OUTCOMES}
RIGHTS: dict[Role, set[Right]] = {
    "submit": _OF_PRODUCT_TEAMS,
    "finance": {Right.READ_COSTS, Right.RECORD_OUTCOMES, Right.PLAN, Right.READ_METRICS},
    "engineer": set(Right) - {Right.ERASE},
    "admin": set(Right),
}
_OVER_ALL_TENANTS = {Right.READ_METRICS, Right.READ_POLICIES, Right.CHANGE_POLICIES, Right.PLAN}


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role
    tenant: str | None = None

    def may(self, right: Right) -> bool:
        return right in RIGHTS[self.role] and not (self.tenant and right in _OVER_ALL_TENANTS)

    def require(self, right: Right) -> None:
        if right not in RIGHTS[self.role]:
            roles = " or ".join(role for role, rights in RIGHTS.items() if right in rights)
            raise Forbidden(
                f"the role {self.role} may not {right.value}; use a key whose role is {roles}"
            )
        if not self.may(right):
            raise Forbidden(f"a key for one tenant may not {right.value}; use one with no tenant")

    def tenant_for(self, asked: str | None) -> str | None:
        """The tenant that a request is about. None leaves it open. Raises Forbidden."""
        if self.tenant and asked and asked != self.tenant:
            raise Forbidden(f"this key is for the tenant '{self.tenant}' alone; name no other")
        return self.tenant or asked
