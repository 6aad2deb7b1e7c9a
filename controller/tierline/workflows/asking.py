"""The one way in which a workflow's code reaches a model step."""

from tierline.steps.eval_case import case_of
from tierline.steps.execution import Execution
from tierline.steps.journal import Place
from tierline.steps.model_call import ModelCall
from tierline.steps.model_step import run_model_step
from tierline.wire.model import ModelAnswer


def ask_model(execution: Execution, place: Place, call: ModelCall) -> ModelAnswer:
    """The accepted answer, which an eval's case gets to see. Raises StepError."""
    answer = run_model_step(execution, place, call)
    if case := case_of(execution.task):
        case.note_answer(place, answer.text)
    return answer
