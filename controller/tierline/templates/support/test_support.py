"""Run with `python -m pytest`, after `pip install pytest`. They need no model or service."""

from support import support

from tierline.testing import run_workflow

ANSWERS = {
    "ask_for_details": "What went wrong?",
    "customer_reply": "It leaks. I want a refund.",
    "classify": "refund",
    "answer": "We will refund you.",
    "approve_refund": lambda draft: draft,
}


def run_ticket(**changed_answers):
    emails = []
    result = run_workflow(
        support,
        {"email": "ana@example.com", "text": "My kettle is broken."},
        answers=ANSWERS | changed_answers,
        tools={"send_email": lambda to, text: emails.append(text)},
    )
    return result, emails


def test_an_approved_refund_is_sent_and_is_no_rework():
    result, emails = run_ticket()
    assert emails == ["What went wrong?", "We will refund you."]
    assert (result.outcome, result.reworked) == ("resolved", False)


def test_an_edited_refund_is_sent_as_edited_and_is_rework():
    result, emails = run_ticket(approve_refund="We will refund half.")
    assert emails[-1] == "We will refund half."
    assert result.reworked


def test_advice_needs_no_approval():
    result, _ = run_ticket(classify="advice")
    assert "approve_refund" not in [step.path for step in result.steps]


def test_a_customer_who_never_replies_is_unresolved():
    result, emails = run_ticket(customer_reply=None)
    assert (result.outcome, emails) == ("unresolved", ["What went wrong?"])
