"""The questions that `run.human` asks, and a page to answer each.

The list is live and so has no buttons: one could move under a click, and approve another draft.
"""

from collections.abc import Sequence
from uuid import uuid4

from tierline.auth.rights import Right
from tierline.base.errors import Conflict
from tierline.dashboard.blocks import Block, Empty, Part, paged
from tierline.dashboard.page import Filter, Visit, page
from tierline.dashboard.pages.product.typed_form import TypedForm, checked, typed_form
from tierline.dashboard.words import gist
from tierline.reports.columns import Column, Row, Table
from tierline.tasks.signals import (
    Answer,
    Approval,
    QuestionFilter,
    answer_question,
    list_questions,
    read_question,
    require_own_question,
)

_ON_A_PAGE = 50
_FILTERS = (Filter("workflow", "Workflow"), Filter("tenant", "Tenant"))


def _open_questions(visit: Visit, limit: int, after: str | None = None) -> Sequence[Row]:
    if after:
        require_own_question(visit.database, visit.caller, after)
    only = {"workflow": visit.query.get("workflow"), "tenant": visit.tenant}
    return list_questions(visit.database, checked(QuestionFilter, after=after, limit=limit, **only))


@page("/inbox", "Inbox", Right.READ_TASKS, _FILTERS, is_live=True)
def show(visit: Visit) -> list[Block]:
    """Tasks that wait for a person to approve, edit or answer."""
    after = visit.query.get("after")
    questions = _open_questions(visit, _ON_A_PAGE + 1, after)
    if not (questions or after):
        return [
            Empty("No question is waiting", "One comes here when a workflow calls `run.human`.")
        ]
    names = ("id", "workflow", "step", "tenant", "asked_at", "expires_at", "task_id")
    rows = [
        {
            "question": gist(question.get("question")) or f"Review {question['step']}",
            "draft": gist(question["draft"]),
            "task": question["key"] or str(question["task_id"]),
            **{name: question[name] for name in names},
        }
        for question in questions[:_ON_A_PAGE]
    ]
    table = Table(
        "questions",
        "Oldest first",
        rows,
        (
            Column("question", link=lambda row: visit.url(f"/inbox/{row['id']}", after=None)),
            "draft",
            Column("task", form="code", link=lambda row: f"/tasks/{row['task_id']}"),
            *("workflow", "tenant", "asked_at"),
            Column("expires_at", blank="Never"),
        ),
        when_empty="No later question is waiting.",
    )
    links = {
        "Oldest": after and visit.url(after=None),
        "Later": len(questions) > _ON_A_PAGE and visit.url(after=rows[-1]["id"]),
    }
    return [paged(table, links)]


def _own_question(visit: Visit) -> Row:
    require_own_question(visit.database, visit.caller, visit.path_params["question_id"])
    return read_question(visit.database, visit.path_params["question_id"])


def _form(question: Row) -> TypedForm:
    if question["can_be_approved"]:
        return typed_form(question["schema"], "Draft", question["draft"])
    return typed_form(question["schema"], "Your answer")


def _why_closed(question: Row) -> str:
    if question["answered_at"] and not question["rejection"]:
        return "it has been answered"
    if question["superseded"]:
        return "its task was retried, and may ask anew"
    if question["has_expired"]:
        return "its time ran out"
    return f"its task is {question['state']}"


@page("/inbox/{question_id}", "Question", Right.READ_TASKS)
def show_question(visit: Visit) -> list[Block]:
    question = _own_question(visit)
    others = [q for q in _open_questions(visit, 2) if q["id"] != question["id"]]
    context = {
        "question": question,
        "form": _form(question),
        "form_id": uuid4(),
        "why_closed": _why_closed(question),
        "next_url": others and visit.url(f"/inbox/{others[0]['id']}"),
    }
    return [Part("product/question.html", context)]


@show_question.action("answer", Right.RUN_TASKS)
def _answer(visit: Visit) -> str:
    question = _own_question(visit)
    if question["is_content_gone"]:
        raise _too_late(question)
    value = _form(question).read(visit.form)
    work = checked(Approval, **{name: visit.form.get(name) for name in Approval.model_fields})
    try:
        answer = Answer(value=value, **dict(work))
        receipt = answer_question(visit.database, str(question["id"]), answer)
    except Conflict:
        raise _too_late(_own_question(visit)) from None
    if not receipt.recorded:
        return "That very answer had been given already. It and its minutes count once."
    if receipt.state == "queued":
        visit.broker.wake_runners()
    if not question["can_be_approved"]:
        return "Your answer is sent."
    return "Approved." if value == question["draft"] else "Your edit is sent."


def _too_late(question: Row) -> Conflict:
    if question["answered_at"] and not question["rejection"]:
        return Conflict("someone else answered first, so yours was not used; theirs is below")
    return Conflict(f"your answer was not used, since {_why_closed(question)}")
