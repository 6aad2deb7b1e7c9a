"""Books with a past, for the exports and for reconciling."""

from datetime import UTC, datetime, timedelta

from tests.support.books import CHEAP_PRICE, api_tier, ask
from tests.support.model_server import PRICE

HOSTILE = '=HYPERLINK("x");=1+1'
GPU = {"tiers": {"cheap": api_tier("small", {"usd_per_hour": "3.6"})}}


def charge(books, at, cost_usd, task_id=None, **columns):
    """Posts a charge as it would have been at that time, in the name of a task."""
    task_id = task_id or books.submit(**{n: columns.pop(n) for n in ("tenant",) if n in columns})
    task = books.task(task_id)
    row = {name: task[name] for name in ("task_id", "tenant", "feature", "workflow")}
    row |= {"kind": "model", "basis": "computed", "cost_usd": cost_usd, "step": "reply"}
    row |= {"tier": "frontier", "provider": "api.openai.com", "model": "gpt-4.1"}
    row |= {"incurred_at": at, "period": str(at)[:10], "input_tokens": 1000, "output_tokens": 100}
    row |= columns
    places = ", ".join(["%s"] * len(row))
    query = f"INSERT INTO tierline.charges ({', '.join(row)}) VALUES ({places}) RETURNING id"
    return books.value(query, *row.values())


def fill_with_every_kind(books):
    """March 2020 is closed and then corrected. This month has calls, people and idle hardware."""
    tiers = {"cheap": api_tier("small", CHEAP_PRICE), "frontier": api_tier("big", PRICE)}
    budgets = [{"tenant": "acme", "per": "month", "usd": 100}]
    books.configure(tiers=tiers, budgets=budgets, timezone="Europe/Berlin")
    old = books.run(tenant="acme", at="2020-03-10 12:00Z")
    lost = charge(books, "2020-03-10 12:00Z", "2.5", old, basis="estimated")
    early = {"kind": "correction", "corrects_id": lost, "input_tokens": 0, "output_tokens": -40}
    charge(books, "2020-03-10 12:00Z", "-0.25", old, **early)
    assert books.cli("close", "2020-03").exit_code == 0
    (books.folder / "bill.csv").write_text("day,model,cost\n2020-03-10,gpt-4.1,2.35\n")
    assert books.cli("reconcile", "bill.csv", "--post").exit_code == 0
    books.outcome(old, event="corrected", human_minutes=6, at=datetime(2020, 3, 20, tzinfo=UTC))

    books.run(ask("reply"), {"tool": 1}, tenant="acme", feature="chat", value_usd=4)
    books.run(ask("reply", rejected_by=["cheap"]), tenant="Zoë", feature=HOSTILE)
    books.configure(tiers=tiers | GPU["tiers"])
    since = datetime.now(UTC) - timedelta(minutes=10)
    books.sql("SELECT tierline.scale_machine('cheap', 2, %s)", since)
    task_id = books.run(ask("reply", work_ms=2000), tenant="acme", feature="chat")
    assert books.cli("hardware", "post").exit_code == 0
    books.outcome(task_id, event="corrected", human_minutes=2)
    books.configure(human_usd_per_hour=None)
    books.outcome(task_id, human_minutes=3)
