"""Run with `python -m pytest`, after `pip install pytest`. They need no model or service."""

import json
from pathlib import Path

from contract import contract

from tierline.testing import run_workflow

SAMPLE = json.loads(Path(__file__).with_name("contract.json").read_text())


def test_only_risky_clauses_go_to_the_lawyer():
    answers = {"risk": "low", "clauses[17]/risk": "high", "confirm": "high"}
    result = run_workflow(contract, SAMPLE, answers=answers)
    assert result.output.risky == [18]
    assert [step.path for step in result.steps if step.kind == "human"] == ["clauses[17]/confirm"]
    assert (result.outcome, result.reworked) == ("resolved", False)


def test_a_lawyer_who_overrules_the_model_is_rework():
    answers = {"risk": "low", "clauses[0]/risk": "high", "confirm": "low"}
    result = run_workflow(contract, SAMPLE, answers=answers)
    assert (result.output.risky, result.reworked) == ([], True)


def test_a_clause_that_fails_is_named_and_the_others_are_reviewed():
    answers = {"risk": "high", "clauses[2]/risk": "no idea", "confirm": "high"}
    result = run_workflow(contract, SAMPLE, answers=answers)
    assert list(result.output.not_reviewed) == [3]
    assert (len(result.output.risky), result.outcome) == (39, "unresolved")
