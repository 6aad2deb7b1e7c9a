"""What commands say when a result could be misread."""

import json
import re

import pytest

from tests.support.books import Books, ask
from tierline.base.json_output import to_json
from tierline.cli.tasks.view import print_task
from tierline.tasks.reading import read_task

RULES = [
    {"when": {"max_output_tokens": {"max": 150}}, "route": ["cheap", "frontier"]},
    {"route": ["frontier"]},
]


@pytest.fixture(scope="module")
def books(shared_servers, tmp_path_factory):
    caps = [{"tenant": tenant, "per": "month", "usd": 1} for tenant in ("acme", "Acme")]
    with Books(shared_servers, tmp_path_factory.mktemp("hints"), RULES, budgets=caps) as books:
        books.run(ask("reply"), tenant="acme")
        yield books


def test_a_cap_on_a_tenant_with_no_task_is_pointed_out(books):
    assert re.findall("No task has had the tenant '(.*)'", books.cli("budget", "apply").stderr) == [
        "Acme"
    ]


def test_a_filter_that_matches_nothing_is_not_taken_for_an_empty_ledger(books):
    assert "spelling and case" in books.cli("report", "--tenant", "ACME").stdout


def test_an_empty_review_has_a_reviews_header(books):
    full, empty = (
        books.cli("report", "--review", "--format", "csv", "--tenant", tenant).stdout.splitlines()
        for tenant in ("acme", "nobody")
    )
    assert empty[0].startswith("month,") and {*empty[0].split(",")} <= {*full[0].split(",")}


def test_explain_names_a_size_that_it_assumed(books):
    assumed = "max_output_tokens was not given, so it is taken as 100"
    assert assumed in books.cli("policy", "explain", "step=reply").stdout
    assert "not given" not in books.cli("policy", "explain", "max_output_tokens=9").stdout


def test_a_floor_may_be_a_percentage(books):
    as_percent, as_fraction = (
        books.cli("policy", "tune", "--min-agreement", share).output for share in ("90%", "0.9")
    )
    assert as_percent == as_fraction and "between 0 and 1" not in as_percent


def test_a_tasks_cost_is_marked_when_a_part_of_it_is_an_estimate(books, capsys):
    stored = read_task(books.database, books.run(ask("reply")))
    task = json.loads(to_json(stored))
    print_task(task)
    task["estimated_charges"] = 1
    print_task(task)
    assert re.findall(r"^cost +(~?)\$", capsys.readouterr().out, re.M) == ["", "~"]
