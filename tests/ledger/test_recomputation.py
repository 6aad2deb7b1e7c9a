"""Every relation equals a plain recomputation, whatever the order and repeats of the input."""

import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from tests.ledger.oracle import Task, recompute
from tests.support.books import ask
from tierline.ledger.bookkeeping import fold_changes, resolve_silent_tasks

GROUP = ["day", "tenant", "feature", "workflow"]
# The key of each relation, and the columns that other tests are about.
RELATIONS = {
    "tasks": (
        ["key"],
        "task_id tenant feature workflow submitted_at finished_at state redo_of original_task_id "
        "purpose estimated_charges unpriced_charges",
    ),
    "cost_per_resolved_task": (GROUP, ""),
    "margin": (GROUP[:3], ""),
    "spend": (
        [*GROUP, "step", "tier", "model", "kind"],
        "tier_fingerprint provider machine purpose",
    ),
    "rework": ([*GROUP, "step", "tier"], ""),
    "savings": ([*GROUP, "step", "tier"], "baseline_tier"),
    "chargeback": (["period", "tenant", "feature", "kind"], ""),
    "budgets": (
        ["tenant"],
        "period feature workflow per overflow forecast_usd remaining_today_usd",
    ),
}
ZONES = ["America/Sao_Paulo", "Asia/Kathmandu", "Pacific/Auckland"]
TENANTS = ["acme", "bolt"]


def invent_tasks(rng, now, count):
    tasks = []
    times = sorted(now - timedelta(hours=rng.uniform(1, 1500)) for _ in range(count))
    for number, submitted_at in enumerate(times):
        names = rng.sample(["classify", "reply", "hard", "check"], rng.randint(0, 3))
        steps = [
            ask(
                name,
                (rng.randint(200, 3000), rng.randint(1, 400)),
                rng.choice([[], [], [], ["cheap"], ["cheap", "frontier"]]),
                cached=rng.choice([0, 150]),
            )
            for name in names
        ]
        steps += [{"tool": number}] * (rng.random() < 0.3)
        tenant = rng.choice(TENANTS)
        earlier = [task for task in tasks if task.tenant == tenant]
        tasks.append(
            Task(
                f"t{number}",
                tenant,
                rng.choice(["chat", "mail"]),
                rng.choice(["scripted", "quiet"]),
                rng.sample(steps, len(steps)),
                rng.choice([True, False, None, None]),
                rng.choice([None, 4]),
                rng.choice([*names, None]),
                submitted_at,
                rng.choice(earlier) if earlier and rng.random() < 0.25 else None,
            )
        )
    return tasks


def invent_records(rng, task, now):
    # Few distinct times, so that there are ties.
    times = [task.submitted_at + timedelta(minutes=30), now - timedelta(minutes=1)]
    for number in range(rng.choice([0, 0, 1, 2, 4])):
        record = {
            "event": rng.choice(["resolved", "unresolved", "corrected", "reopened", None]),
            "human_minutes": rng.choice([None, 2, 7]),
            "value_usd": rng.choice([None, None, 3, 9]),
        }
        record = {name: value for name, value in record.items() if value} or {"value_usd": 1}
        record["at"] = rng.choice(times)
        # One that fails, or has not run, lacks some of these.
        steps = [{"step": step.get("name", "look_up")} for step in task.steps]
        record |= rng.choice([{}, {}, *steps])
        record |= rng.choice([{}, {"id": f"record-{number}"}])
        if record not in task.records:
            task.records.append(record)


@pytest.mark.parametrize("seed", range(len(ZONES)))
def test_every_relation_equals_a_plain_recomputation(open_books, seed):
    rng, now = random.Random(seed), datetime.now(UTC)
    first_zone, zone = (ZoneInfo(ZONES[(seed + n) % 3]) for n in (0, seed % 2))
    if len({now.astimezone(z).month for z in (first_zone, zone)}) > 1:
        zone = first_zone
    raise_day = date.today() - timedelta(days=20)
    books = open_books(
        timezone=first_zone.key,
        human_usd_per_hour=[{"usd_per_hour": 30}, {"from": raise_day, "usd_per_hour": 45}],
        budgets=[{"tenant": tenant, "per": "month", "usd": 100} for tenant in TENANTS],
    )
    tasks = invent_tasks(rng, now, 45)
    news = []

    def deliver(count):
        rng.shuffle(news)
        for _ in range(min(count, len(news))):
            if rng.random() < 0.2:
                books.database.call("fold", most=rng.randint(1, 40))
            books.outcome(**news.pop())

    for task in tasks:
        is_marked_at_once = task.redo_of and rng.random() < 0.5
        task_id = books.submit(
            *task.steps,
            script={name: getattr(task, name) for name in ("resolved", "value_usd", "returns")},
            **{name: getattr(task, name) for name in ("workflow", "key", "tenant", "feature")},
            redo_of=task.redo_of.key if is_marked_at_once else None,
        )
        invent_records(rng, task, now)
        marks = [{"redo_of": task.redo_of.key}] if task.redo_of and not is_marked_at_once else []
        news += [{"key": task.key, **r} for r in task.records + marks] * rng.randint(1, 3)
        move(books, task_id, submitted_at=task.submitted_at)
        deliver(rng.randint(0, 3))
        if task not in tasks[-3:]:
            books.run_queued()
            task.finished_at = task.submitted_at + timedelta(seconds=5)
            move(books, task_id, finished_at=task.finished_at)
    deliver(len(news))
    resolve_silent_tasks(books.database)

    def minute_usd(at):
        return Decimal(45 if at.astimezone(first_zone).date() >= raise_day else 30) / 60

    assert_equal(books, recompute(tasks, first_zone, now, minute_usd))
    books.configure(timezone=zone.key)
    posted = recompute(tasks, first_zone, now, minute_usd)["chargeback"]
    expected = recompute(tasks, zone, now, minute_usd) | {"chargeback": posted}
    books.database.call("fold", most=50)
    assert_equal(books, expected)
    fold_changes(books.database)
    assert books.value("SELECT count(*) FROM tierline.changes") == 0
    assert_equal(books, expected)
    assert books.value("SELECT sum(cost_usd) FROM finance.charges") == sum(
        row["cost_usd"] for row in expected["tasks"].values()
    )

    month = now.astimezone(zone).date().replace(day=1)
    books.cli("close", f"{month:%Y-%m}", "--early")
    snapshot = books.sql("SELECT * FROM finance.closed_unit_costs")
    of_month = [row for key, row in expected["cost_per_resolved_task"].items() if key[0] >= month]
    for name in ("tasks", "finished", "resolved", "reworked", "cost_usd", "rework_cost_usd"):
        assert sum(row[name] for row in snapshot) == sum(row[name] for row in of_month)
    assert books.value("SELECT cost_usd FROM finance.closed_periods") == sum(
        row["cost_usd"] for row in expected["chargeback"].values()
    )


def move(books, task_id, **time):
    [(column, at)] = time.items()
    books.sql(f"UPDATE tierline.tasks SET {column} = %s WHERE id = %s", at, task_id)
    books.sql("SELECT tierline.refresh_outcome(%s)", task_id)


def assert_equal(books, expected):
    for relation, (key, left_out) in RELATIONS.items():
        rows = books.sql(f"SELECT * FROM finance.{relation}")
        found = {tuple(row.pop(name) for name in key): row for row in rows}
        assert len(found) == len(rows) > 0
        assert set(found) == set(expected[relation]), relation
        for group, row in found.items():
            names = set(row) - {"policy_version", *left_out.split()}
            assert set(expected[relation][group]) <= names
            wanted = {name: expected[relation][group][name] for name in names}
            assert {name: row[name] for name in names} == wanted, (relation, group)
