"""Tierline runs agent tasks, tiers each step by policy, and says what a resolved task costs.

The names in `__all__`, and `tierline.testing`, are the public Python surface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tierline.base.errors import (
    AgentStopped,
    AnswerRejected,
    BranchesFailed,
    BudgetExceeded,
    ConfigError,
    Conflict,
    Forbidden,
    InvalidRequest,
    NotFound,
    StepError,
    TaskFailed,
    TierlineError,
    TierUnavailable,
    ToolError,
    Unavailable,
)

if TYPE_CHECKING:
    from tierline.client import Client, TaskHandle
    from tierline.steps.tool import tool
    from tierline.steps.tool_call import tool_context
    from tierline.workflows.as_step import as_step
    from tierline.workflows.definition import workflow
    from tierline.workflows.prompt import image
    from tierline.workflows.run import Run

__all__ = [
    "AgentStopped",
    "AnswerRejected",
    "BranchesFailed",
    "BudgetExceeded",
    "Client",
    "ConfigError",
    "Conflict",
    "Forbidden",
    "InvalidRequest",
    "NotFound",
    "Run",
    "StepError",
    "TaskFailed",
    "TaskHandle",
    "TierUnavailable",
    "TierlineError",
    "ToolError",
    "Unavailable",
    "as_step",
    "image",
    "tool",
    "tool_context",
    "workflow",
]

# Loaded on first use, so that the command line starts without pydantic.
_HOMES = {
    "Client": "tierline.client",
    "TaskHandle": "tierline.client",
    "Run": "tierline.workflows.run",
    "tool": "tierline.steps.tool",
    "tool_context": "tierline.steps.tool_call",
    "as_step": "tierline.workflows.as_step",
    "image": "tierline.workflows.prompt",
    "workflow": "tierline.workflows.definition",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tierline' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
