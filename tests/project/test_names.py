"""The names in a rule, held against the workflows' code and the tasks that have run."""

import json

import pytest

from tests.support.books import Books, ask

REST = {"route": "frontier"}
FLOWS = """\
from tierline import workflow

def shorten(run):
    run.openai_client("shorten")

@workflow
def triage(run, ticket: dict):
    run.ask("classify", "Hello", kind="moderation")
    run.agent(step="reply", prompt="Hello", tools=[])

@workflow(name="billing")
def bill(run, ticket: dict):
    run.ask("total", "Hello")
"""


def rules(**when):
    return [{"when": when, "route": "frontier"}, REST]


@pytest.mark.parametrize(
    ("when", "meant"),
    [
        ({"step": "replly"}, "reply"),
        ({"step": ["reply", "Classify"]}, "classify"),
        ({"step": "shortn", "workflow": "billing"}, "shorten"),
        ({"kind": "clasify"}, "classify"),
        ({"kind": "moderaton"}, "moderation"),
        ({"feature": "triag"}, "triage"),
        ({"tenant": "acem"}, "acme"),
    ],
)
def test_with_no_database_the_code_and_the_config_show_a_misspelling(desk, when, meant):
    desk.write("desk_flows.py", FLOWS)
    desk.configure(budgets=[{"tenant": "acme", "per": "day", "usd": 1}])
    desk.policy("policy.yaml", *rules(**when))
    said = desk.run("policy", "check", status=1)
    assert said.startswith("policy.yaml:3: ") and f"did you mean '{meant}'?" in said


def test_a_step_of_another_workflow_is_named(desk):
    desk.write("desk_flows.py", FLOWS)
    desk.policy("policy.yaml", *rules(workflow="billing", step="reply"))
    assert "it is a step of triage" in desk.run("policy", "check", status=1)


def test_before_anything_has_run_a_name_like_no_other_fails_nothing(desk, database):
    desk.write("desk_flows.py", FLOWS)
    desk.policy("policy.yaml", *rules(step="translate", tenant="acme", feature="chat"))
    assert "'translate'" in desk.run("policy", "check")
    desk.policy("policy.yaml", *rules(step=["reply", "total", "shorten"], kind="moderation"))
    assert desk.run("policy", "check").count("\n") == 1


@pytest.fixture(scope="module")
def books(shared_servers, tmp_path_factory):
    with Books(shared_servers, tmp_path_factory.mktemp("names"), [REST]) as books:
        books.run(ask("summarise"), ask("round_1"), tenant="team-a", feature="checkout")
        yield books


def checked(books, command="check", **when):
    (books.folder / "new.yaml").write_text(json.dumps({"name": "new", "rules": rules(**when)}))
    return books.cli("policy", command, "new.yaml")


@pytest.mark.parametrize(
    ("when", "meant"),
    [
        ({"step": "sumarise"}, "summarise"),
        ({"tenant": "Team_A"}, "team-a"),
        ({"feature": "chekout"}, "checkout"),
    ],
)
def test_the_tasks_that_have_run_show_a_misspelling(books, when, meant):
    for command in ("check", "apply"):
        done = checked(books, command, **when)
        assert done.exit_code == 1 and f"did you mean '{meant}'?" in done.output


def test_the_next_of_a_series_is_no_misspelling(books):
    done = checked(books, step=["summarise", "round_2"], tenant="team-b", feature="search")
    assert done.exit_code == 0 and "did you mean" not in done.output
