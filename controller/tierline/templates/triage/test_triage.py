"""Run with `python -m pytest`, after `pip install pytest`. They need no model or service."""

from triage import triage

from tierline.testing import in_order, run_workflow


def test_the_reply_is_told_where_the_order_is():
    result = run_workflow(
        triage,
        {"text": "Where is my parcel?", "order_id": "A17"},
        answers={"classify": "delivery", "reply": "It is on its way."},
    )
    assert result.output.topic == "delivery"
    assert result.outcome == "resolved"
    assert "A17 is shipped" in result.steps[-1].request["messages"][-1]["content"]


def test_a_curt_reply_goes_to_the_next_tier():
    result = run_workflow(
        triage,
        {"text": "I cannot log in."},
        answers={"classify": "password", "reply": in_order("No.", "Please use the reset link.")},
    )
    assert result.output.reply == "Please use the reset link."
