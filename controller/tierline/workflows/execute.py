"""Runs a workflow function from the top, against a journal."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

from tierline.base.payloads import to_json_value
from tierline.base.stray_calls import calling_as
from tierline.steps.execution import Execution
from tierline.steps.step import WorkflowFault
from tierline.steps.wait_step import run_value_step
from tierline.workflows.definition import Workflow
from tierline.workflows.run import Run
from tierline.workflows.scope import Scope
from tierline.workflows.sdk_uploads import stop_sdk_uploads


@dataclass(frozen=True)
class Completion:
    output: Any
    json_output: Any
    resolved: bool | None
    value_usd: Decimal | None
    answer_step_id: UUID | None


def execute(workflow: Workflow, execution: Execution) -> Completion:
    """Raises an Interrupt, or whatever the workflow raised."""
    scope = Scope(execution)
    task_input = workflow.parse_input(execution.task.input)
    stop_sdk_uploads()
    with calling_as(execution.task.purpose, scope.note_fault):
        output = scope.run_body(lambda: workflow.function(Run(scope), task_input))
    for name, value in execution.effects.closing_values(output, execution.resolved).items():
        run_value_step(execution, scope.next_place(name), value)
    execution.require_used_up()
    try:
        json_output = to_json_value(output)
    except ValueError as error:
        raise WorkflowFault(
            f"JSON cannot hold what workflow '{workflow.name}' returned ({error}); "
            "return plain data or a pydantic model, then `tierline retry` finishes it at no cost"
        ) from None
    source = execution.sources.of(json_output)
    return Completion(output, json_output, execution.resolved, execution.value_usd, source)
