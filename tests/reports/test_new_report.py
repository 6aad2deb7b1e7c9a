"""The report that CONTRIBUTING.md adds."""

from tests.support.books import ask
from tests.support.manual import ROOT, blocks
from tierline.cli.main import cli
from tierline.reports import kinds


def test_a_new_kind_is_a_report(books, monkeypatch):
    [example] = blocks(ROOT / "CONTRIBUTING.md", "python", under="Adding a report")
    exec(example, namespace := dict(vars(kinds)))
    # The command took its choices from KINDS as it was imported.
    [of] = (option for option in cli.commands["report"].params if "--of" in option.opts)
    monkeypatch.setattr(of.type, "choices", (*of.type.choices, "escalations"))
    monkeypatch.setitem(kinds.KINDS, "escalations", namespace["ESCALATIONS"])

    books.run(ask("reply"), ask("reply", rejected_by=["cheap"]))
    total = books.report("--of", "escalations")["total"]
    assert (total["model_steps"], total["escalation_rate"]) == (2, 0.5)
