"""Why a call was refused for money, in words that the task's tenant may read."""

from decimal import Decimal
from typing import Any
from uuid import UUID

from tierline.db.database import Database
from tierline.steps.attempts import Attempt

_OF_TASK = """
    SELECT coalesce(sum(capped_usd), 0) FROM tierline.releasable WHERE task_id = :task_id
"""
# No row for a cap that tenants share.
_OF_TENANTS_CAP = """
    SELECT coalesce((SELECT estimated_usd + doubtful_usd FROM tierline.cap_doubts
                     WHERE description = :cap), 0)
    FROM tierline.caps WHERE cap ->> 'description' = :cap AND tenant <> '' LIMIT 1
"""


def explain_refusal(
    database: Database, task_id: UUID, attempt: Attempt, refusal: dict[str, Any]
) -> str:
    """`refusal` is what `open_attempt` answered."""
    cap, hold_usd = refusal["cap"], Decimal(refusal["hold_usd"])
    left_usd = Decimal(refusal["left_usd"])
    query = _OF_TENANTS_CAP if "caps_version" in refusal else _OF_TASK
    in_doubt_usd = database.value(query, task_id=task_id, cap=cap)
    if in_doubt_usd is None:
        kind = cap.partition(" of $")[0]
        return (
            f"it could cost {_usd(hold_usd)}, and less is left of {kind} that tenants share; "
            "see `tierline budget list`"
        )
    fix = "raise the cap, or lower max_output_tokens"
    if hold_usd > attempt.hold_usd:
        fix = "raise the cap, or give the tool a new `max_cost_usd` in place of its highest fee"
    if hold_usd <= left_usd + in_doubt_usd:
        fix = (
            f"it counts {_usd(in_doubt_usd)} for calls whose cost is in doubt, so see "
            f"`tierline budget release --help`, or {fix}"
        )
    left = _usd(max(left_usd, Decimal(0)))
    return f"it could cost {_usd(hold_usd)}, and {left} is left of {cap}; {fix}"


def _usd(amount: Decimal) -> str:
    return f"${amount.normalize():f}"
