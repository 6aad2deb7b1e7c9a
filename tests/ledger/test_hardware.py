"""Busy plus idle is exactly the bill."""

import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pytest

from tests.support.books import api_tier, ask
from tests.support.model_server import PRICE
from tierline.ledger.hardware import note_workers, post_hardware

TODAY = datetime.now(UTC).date()
DAY = TODAY - timedelta(days=3)
LOCAL = {"engine": "llama.cpp", "model": "m.gguf"}


def at(hours, day=DAY):
    return datetime.combine(day, time(), UTC) + timedelta(hours=hours)


def with_gpu(open_books, price=None, **config):
    gpu = api_tier("open", price or {"usd_per_hour": 2})
    return open_books(tiers={"cheap": gpu, "frontier": api_tier("big", PRICE)}, **config)


def scale(books, instances, since, machine="cheap"):
    done = books.cli("hardware", "scale", machine, instances, "--since", since.isoformat())
    assert done.exit_code == 0, done.stderr


def past_call(books, tenant, start, end, basis="estimated", machine="cheap", usd_per_hour=2):
    """A task's one call, charged as though it had had an instance to itself."""
    task_id = books.run(tenant=tenant, at=start)
    busy_ms = round((end - start).total_seconds() * 1000)
    books.sql(
        """
        INSERT INTO tierline.charges (task_id, tenant, feature, workflow, tier, machine, kind,
                                      basis, cost_usd, busy_ms, busy_until, incurred_at)
        VALUES (%s, %s, 'scripted', 'scripted', 'cheap', %s, 'hardware', %s, %s, %s, %s, %s)
        """,
        *(task_id, tenant, machine, basis),
        *(round(Decimal(busy_ms) * usd_per_hour / 3_600_000, 12), busy_ms, end, start),
    )
    return task_id


def posted(books, day=DAY):
    """That day's row of utilisation, once the ledger is known to hold exactly its bill."""
    post_hardware(books.database, TODAY - timedelta(days=1))
    assert post_hardware(books.database, TODAY - timedelta(days=1)) == []
    [row] = books.sql("SELECT * FROM finance.utilisation WHERE day = %s", day)
    ledger = """
        SELECT coalesce(sum(cost_usd), 0) FROM finance.charges, tierline.settings
        WHERE (incurred_at AT TIME ZONE timezone)::date = %s AND (kind = 'idle') = %s
    """
    assert books.value(ledger, day, True) == row["idle_cost_usd"]
    assert books.value(ledger, day, False) == row["busy_cost_usd"]
    assert row["busy_cost_usd"] + row["idle_cost_usd"] == row["bill_usd"]
    return row


def idle_by_tenant(books, day=DAY):
    query = "SELECT tenant, idle_cost_usd FROM finance.cost_per_resolved_task WHERE day = %s"
    return {row["tenant"]: row["idle_cost_usd"] for row in books.sql(query, day)}


def test_concurrent_calls_share_an_instance_and_idle_follows_busy(open_books):
    books = with_gpu(open_books)
    scale(books, 1, at(0))
    long = past_call(books, "acme", at(1), at(5))
    short = past_call(books, "bolt", at(3), at(5))
    before = books.report("--until", DAY)["total"]
    assert (before["estimated_charges"], before["idle_pending"]) == (2, True)

    row = posted(books)
    assert (row["bill_usd"], row["busy_hours"], row["idle_cost_usd"]) == (48, 4, 40)
    assert (books.task(long)["cost_usd"], books.task(short)["cost_usd"]) == (6, 2)
    assert idle_by_tenant(books) == {"acme": 30, "bolt": 10}
    total = books.report("--until", DAY)["total"]
    assert (total["cost_per_resolved_usd"], total["loaded_cost_per_resolved_usd"]) == ("4", "24")
    assert (total["estimated_charges"], total["idle_pending"]) == (0, False)
    # A day with no call goes as the last day that had some.
    assert idle_by_tenant(books, DAY + timedelta(days=1)) == {"acme": 36, "bolt": 12}
    assert "16.7%" in books.cli("report", "--of", "utilisation", "--until", DAY).stdout


def test_a_machine_that_nobody_used_is_charged_to_nobody(open_books):
    books = with_gpu(open_books)
    scale(books, 2, at(12))
    assert posted(books)["bill_usd"] == 48
    assert idle_by_tenant(books) == {None: 48}


def test_late_news_posts_only_the_difference(open_books):
    books = with_gpu(open_books)
    scale(books, 1, at(0))
    first = past_call(books, "acme", at(1), at(3))
    posted(books)
    past_call(books, "bolt", at(1), at(3))
    assert (posted(books)["bill_usd"], books.task(first)["cost_usd"]) == (48, 2)
    scale(books, 2, at(2))
    books.configure(tiers=books._written["tiers"] | {"cheap": api_tier("m", {"usd_per_hour": 9})})
    assert (posted(books)["bill_usd"], books.task(first)["cost_usd"]) == (92, 3)


def test_a_call_across_midnight_is_split_between_the_days(open_books):
    books = with_gpu(open_books)
    scale(books, 1, at(0))
    task = past_call(books, "acme", at(23), at(27))
    assert [posted(books, DAY + timedelta(days=n))["busy_hours"] for n in (0, 1)] == [1, 3]
    assert books.task(task)["cost_usd"] == 8


@pytest.mark.parametrize("seed", range(2))
def test_random_calls_cost_what_a_minute_by_minute_count_gives(open_books, seed):
    rng, books = random.Random(seed), with_gpu(open_books, {"usd_per_hour": 7})
    steps = {0: 1} | {rng.randrange(1, 300): rng.randint(0, 3) for _ in range(5)}
    for minute, instances in steps.items():
        scale(books, instances, at(minute / 60))
    starts = [rng.randrange(280) for _ in range(25)]
    calls = [range(start, start + rng.randint(1, 60)) for start in starts]
    tasks = [
        past_call(books, f"t{n % 3}", at(call.start / 60), at(call.stop / 60), usd_per_hour=7)
        for n, call in enumerate(calls)
    ]
    shares, instance_minutes = [0] * len(calls), 0
    for minute in range(24 * 60):
        running = [n for n, call in enumerate(calls) if minute in call]
        instances = max(steps[max(m for m in steps if m <= minute)], bool(running))
        instance_minutes += instances
        for n in running:
            shares[n] += min(1, instances / len(running))
    assert float(posted(books)["bill_usd"]) == pytest.approx(instance_minutes * 7 / 60)
    costs = [float(books.task(task)["cost_usd"]) for task in tasks]
    assert costs == pytest.approx([minutes * 7 / 60 for minutes in shares])


def test_a_pool_is_billed_for_its_live_workers(open_books):
    local = LOCAL | {"price": {"usd_per_hour": 2}}
    books = open_books(tiers={"cheap": local, "frontier": api_tier("big", PRICE)})
    note_workers(books.database, "cheap", ["a", "b"])
    seen = "UPDATE tierline.machine_workers SET (first_seen_at, last_seen_at) = (%s, %s) WHERE "
    books.sql(seen + "worker_id = 'a'", at(-2), at(10))
    books.sql(seen + "worker_id = 'b'", at(8), at(11))
    for start in (8, 8.5):
        past_call(books, "acme", at(start), at(start + 1), basis="computed")
    row = posted(books)
    assert (row["instance_hours"], row["busy_hours"], row["idle_cost_usd"]) == (13, 2, 22)
    assert not books.sql("SELECT FROM finance.charges WHERE kind = 'correction'")
    assert "live model workers" in books.cli("hardware", "scale", "cheap", 3).stderr


def test_tiers_share_a_machine_that_is_written_off_over_its_life(open_books):
    bought = DAY - timedelta(days=364)
    price = {"from": bought, "purchase_usd": 8760, "lifetime_years": 1, "running_usd_per_hour": 1}
    on_box = LOCAL | {"machine": "box"}
    books = open_books(
        machines={"box": {"price": price}}, tiers={"cheap": on_box, "frontier": on_box}
    )
    scale(books, 1, at(0), "box")
    assert books.config.tiers["cheap"].price_at(at(-1, bought)).usd_per_hour == 1
    assert [posted(books, DAY + timedelta(days=n))["bill_usd"] for n in (0, 1)] == [48, 24]
    books.run(ask("reply", rejected_by=["cheap"], work_ms=3600))
    charges = books.sql("SELECT * FROM finance.charges WHERE kind = 'hardware' ORDER BY charge_id")
    assert [(c["tier"], c["machine"], c["basis"]) for c in charges] == [
        ("cheap", "box", "estimated"),
        ("frontier", "box", "estimated"),
    ]
    # The scripted calls claim the same 3.6 s, so the second is at once estimated at about half.
    assert charges[0]["cost_usd"] == Decimal("0.001")
    assert Decimal("0.0005") <= charges[1]["cost_usd"] < Decimal("0.001")
    assert "box" in books.cli("hardware", "post").stdout
    assert books.value("SELECT sum(cost_usd) FROM finance.chargeback") == books.value(
        "SELECT sum(bill_usd) FROM finance.utilisation"
    )


def test_a_day_is_as_long_as_the_time_zone_makes_it(open_books):
    books = with_gpu(open_books, timezone="Europe/Berlin")
    spring = date(TODAY.year - 1, 3, 31)
    spring -= timedelta(days=(spring.weekday() + 1) % 7)
    books.sql("SELECT tierline.scale_machine('cheap', 1, %s)", at(-24, spring))
    books.database.call("post_machine_day", machine="cheap", day=spring)
    assert books.value("SELECT instance_hours FROM finance.utilisation") == 23


def test_a_restart_keeps_a_recorded_scale_and_a_removed_tier_stops_its_bill(open_books):
    books = with_gpu(open_books)
    books.cli("hardware", "scale", "cheap", 4)
    books.configure()
    now = "SELECT tierline.scale_at('cheap', now())"
    assert books.value(now) == 4
    books.configure(tiers={name: api_tier(name, PRICE) for name in ("cheap", "frontier")})
    assert books.value(now) == 0
    assert "there is no machine 'cheap'" in books.cli("hardware", "scale", "cheap", 1).stderr


def test_a_back_dated_scale_holds_until_a_later_record(open_books):
    books = with_gpu(open_books)
    scale(books, 3, at(0))
    assert books.value("SELECT tierline.scale_at('cheap', now())") == 3
    earlier = books.cli("hardware", "scale", "cheap", 1, "--since", at(-24).isoformat())
    assert f"A later record stands: 3 from {DAY}T00:00:00." in earlier.stdout


def test_a_wrong_price_is_corrected_only_on_request(open_books):
    books = with_gpu(open_books, {"usd_per_hour": 200})
    scale(books, 1, at(0))
    task = past_call(books, "acme", at(1), at(2), usd_per_hour=200)
    posted(books)
    books.configure(tiers=books._written["tiers"] | {"cheap": api_tier("m", {"usd_per_hour": 2})})
    assert f"give --reprice-since {DAY}" in books.cli("hardware", "post").stdout
    assert posted(books)["bill_usd"] == 4800
    assert "reprice" not in books.cli("hardware", "post", "--reprice-since", DAY).stdout
    assert (posted(books)["bill_usd"], books.task(task)["cost_usd"]) == (48, 2)
    assert "cheap tier loses money by standing idle" in books.report()["findings"][0]


def test_a_lost_call_that_settles_after_its_day_was_posted_ends_at_its_true_cost(open_books):
    books = with_gpu(open_books, {"usd_per_hour": 3600})

    def lose_it_and_post():
        books.sql("SELECT tierline.abandon_attempt(id) FROM tierline.attempts")
        books.cli("hardware", "post")
        assert books.report()["total"]["estimated_charges"] == 1

    books.during_calls = lose_it_and_post
    task = books.run(ask("reply", work_ms=20))
    assert books.task(task)["cost_usd"] == Decimal("0.02")
    books.cli("hardware", "post")
    assert books.report()["total"]["estimated_charges"] == 0
    assert books.value("SELECT sum(cost_usd) FROM finance.charges") == books.value(
        "SELECT sum(bill_usd) FROM finance.utilisation"
    )
