"""Run with `python -m pytest`, after `pip install pytest`. They need no model or service."""

from lead import lead

from tierline.testing import calls, in_order, run_workflow

LEAD = {"email": "mei@freight.example", "message": "We need 300 seats."}


def test_the_agent_looks_the_company_up_and_each_turn_is_a_step():
    # pydantic-ai takes its output as a call of a tool named final_result.
    turns = in_order(
        calls("look_up_company", domain="freight.example"), calls("final_result", fit="hot")
    )
    result = run_workflow(lead, LEAD, answers={"qualify": turns})
    assert (result.output.fit, result.outcome) == ("hot", "resolved")
    assert result.steps[1].request["messages"][-1]["content"] == "1200 employees"


def test_a_result_that_does_not_fit_goes_to_the_next_tier():
    tiers = in_order(calls("final_result", fit="boiling"), calls("final_result", fit="warm"))
    result = run_workflow(lead, LEAD, answers={"qualify": tiers})
    [step] = result.steps
    assert (result.output.fit, len(step.rejected)) == ("warm", 1)
