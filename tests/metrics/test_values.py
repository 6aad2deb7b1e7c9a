import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import patch

import pytest
from pydantic import BaseModel, field_validator

from tests.metrics.scraping import Scrape, api, open_broker
from tests.support import books as scripts
from tests.support.books import Books, ask
from tests.support.cluster import eventually
from tests.support.ledgers import charge
from tierline import Run, tool, workflow
from tierline.base.errors import ConfigError
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.ledger.bookkeeping import fold_changes
from tierline.metrics.counting import Labels, count_observations
from tierline.wire.model import EngineError, ModelAnswer, Timing, ToolCall, Usage
from tierline_workers.model_worker.process import run_model_worker
from tierline_workers.model_worker.processor import this_processor
from tierline_workers.runner.upkeep import keep_counters

WORKFLOWS = [scripts.__name__, "timed_flows"]
FLOWS = "from tests.metrics.test_values import agent, client, hasty, typed\n"
STREAMED = Timing(queue_ms=50, network_ms=100, inference_ms=2150, first_token_ms=300, hops=1)


class Number(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def _is_known(cls, n):
        return {1: 1, 2: 2}[n]


@tool
def double(number: Number) -> int:
    return 2 * number.n


@workflow(latency_budget={"first_token": "200ms", "hops": 1, "network": "1s", "target": "90%"})
def hasty(run: Run, given: dict):
    return [run.ask(f"ask{n}", "Well?") for n in range(given["asks"])]


@workflow()
def typed(run: Run, given: dict):
    run.ask("hard", "Well?", output=Number, check=lambda number: number.n == 1)


@workflow()
def agent(run: Run, given: dict):
    run.agent("hard", "Well?", tools=[double], max_turns=1)


@workflow()
def client(run: Run, given: dict):
    schema = Number.model_json_schema()
    run.openai_client("hard").chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Well?"}],
        tools=[{"type": "function", "function": {"name": "double", "parameters": schema}}],
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
    )


@pytest.fixture
def broker(shared_servers):
    return open_broker(shared_servers)


@pytest.fixture
def books(shared_servers, tmp_path):
    (tmp_path / "timed_flows.py").write_text(FLOWS)
    with Books(shared_servers, tmp_path, workflows=WORKFLOWS) as books:
        yield books


@pytest.fixture
def scrape(books, broker):
    """Also checks that no counter is below the one before."""
    last = {}
    api_of = cache(lambda project: api(books, broker))

    def scrape():
        now = Scrape(api_of(books.project))
        assert {k: v for k, v in now.counters().items() if v < last.get(k, 0)} == {}
        last.update(now.counters())
        return now

    return scrape


def answering(text="Yes.", timing=STREAMED, **more):
    usage = Usage(input_tokens=40, output_tokens=101)
    answer = ModelAnswer(text=text, usage=usage, timing=timing, **more)
    return patch.object(scripts._Engine, "call", return_value=answer)


def run_flow(books, name, asks=1):
    books.submit(workflow=name, script={"asks": asks})
    books.run_queued()


def test_quality_alerts_are_counted_by_cause_from_zero(books, scrape):
    for cause in ("canary", "drift", "canary"):
        books.sql("SELECT tierline.raise_quality_alert(%s, 'Worse.', '{}')", cause)
    now = scrape()
    counts = [now("quality_alerts_total", cause=cause) for cause in ("drift", "canary", "eval")]
    assert counts == [1, 2, 0]


def test_calls_money_and_outcomes_are_counted(books, broker, scrape):
    assert set(scrape().counters().values()) == {0}
    books.run(ask("a"), ask("b", rejected_by=["cheap"]), {"tool": 1})
    books.run(ask("a", rejected_by=["cheap", "frontier"]))
    books.sql("SELECT tierline.cancel_task(%s)", books.submit())
    seen = scrape()
    assert [seen("calls_total", tier="cheap", state=s) for s in ("accepted", "rejected")] == [1, 2]
    assert seen("calls_total") == 5
    assert seen("input_tokens_total", tier="cheap") == 3000
    assert seen("output_tokens_total", tier="frontier") == 200
    assert seen("first_answers_total") == 3
    assert seen("escalations_total") == seen("escalations_total", tier="cheap") == 2
    assert seen("schema_errors_total") == 0
    assert seen("spend_usd_total", tier="cheap", kind="model") == 3 * 140 / 1e6
    assert seen("spend_usd_total", tier="none", kind="tool") == 0.001
    assert seen("spend_usd_total") == float(
        books.value("SELECT sum(cost_usd) FROM finance.charges")
    )
    for state in ("completed", "failed", "cancelled"):
        assert seen("tasks_ended_total", workflow="scripted", state=state) == 1
    assert [seen("outcomes_total", outcome=o) for o in ("resolved", "unresolved")] == [1, 2]
    another_replica = api(books, broker)
    assert Scrape(another_replica).series == seen.series


def test_speed_and_breaches(books, scrape):
    with answering():
        run_flow(books, "hasty", asks=2)
    # An answer that came whole says nothing of the speed of decoding.
    with answering(timing=Timing(inference_ms=150, first_token_ms=150)):
        run_flow(books, "hasty")
    with answering(timing=Timing(inference_ms=200_000, first_token_ms=200_000)):
        books.run(ask("hard"))
    seen = scrape()
    buckets = [
        seen("first_token_seconds_bucket", tier="cheap", le=bound)
        for bound in ("0.1", "0.2", "0.35", "1.0", "+Inf")
    ]
    assert buckets == [0, 1, 3, 3, 3]
    assert seen("first_token_seconds_sum", tier="cheap") == 0.75
    assert seen("first_token_seconds_bucket", tier="frontier", le="120.0") == 0
    assert seen("first_token_seconds_count", tier="frontier") == 1
    assert (seen("decode_tokens_total"), seen("decode_seconds_total")) == (200, 4)
    assert seen("latency_budgeted_tasks_total") == 2
    assert seen("latency_breached_tasks_total", workflow="hasty") == 1
    assert seen("latency_allowed_breaches_total", workflow="hasty") == 0.2
    broken = [seen("latency_breaches_total", budget=b) for b in ("first_token", "hops", "network")]
    assert broken == [1, 1, 0]


def test_a_wrong_shape_is_told_from_other_rejections(books, scrape):
    def calling(name, arguments):
        return {"text": "", "tool_calls": [ToolCall(id="1", name=name, arguments=arguments)]}

    for flow, answer, rejection in [
        ("typed", {"text": '{"n": "one"}'}, "schema"),
        ("typed", {"text": '{"n": 3}'}, "schema"),
        ("typed", {"text": '{"n": 2}'}, "check"),
        ("typed", {"text": ""}, "empty"),
        ("typed", {"text": '{"n":', "finish_reason": "length"}, "cut_off"),
        ("agent", calling("double", '{"number": 1}'), "schema"),
        ("agent", calling("double", '{"number": {"n": 3}}'), "schema"),
        ("agent", calling("triple", "{}"), "schema"),
        ("client", calling("double", "{}"), "schema"),
        ("client", calling("triple", "{}"), "schema"),
        ("client", {"text": "[]"}, "schema"),
    ]:
        with answering(**answer):
            run_flow(books, flow)
        query = "SELECT state, rejection FROM tierline.attempts ORDER BY started_at DESC"
        assert books.sql(query)[0] == {"state": "rejected", "rejection": rejection}
    assert scrape()("schema_errors_total", tier="frontier") == 8


def test_a_judged_answer_counts_once(shared_servers, tmp_path, broker):
    rules = [{"route": ["cheap"], "judge": {"tier": "frontier", "criteria": "It is kind."}}]
    with Books(shared_servers, tmp_path, rules) as books:
        books.run(ask("a"))
        seen = Scrape(api(books, broker))
    assert seen("calls_total") == seen("calls_total", state="accepted") == 2
    assert seen("output_tokens_total", tier="cheap") == 100
    assert seen("first_answers_total") == 1


def test_work_shows_while_its_task_runs(books, scrape):
    cap = {"tenant": "acme", "per": "day"}
    books.configure(budgets=[cap | {"usd": 2}, cap | {"usd": 5}, {"per": "month", "usd": 9}])
    during = []
    books.during_calls = lambda: during.append(scrape())
    books.submit(ask("a"), ask("hard"), tenant="acme")
    books.submit(workflow="quiet", tenant="acme")
    books.run_queued()
    seen = during[1]
    attempt = books.sql("SELECT * FROM tierline.attempts WHERE tier = 'frontier'")[0]
    assert seen("queued_tasks") == seen("queued_tasks", workflow="quiet") == 1
    assert seen("queue_depth") == seen("queue_depth", tier="frontier") == 1
    assert seen("tokens_in_flight", tier="frontier") == attempt["estimated_tokens"] + 999
    assert (seen("calls_total", tier="cheap"), seen("tasks_ended_total")) == (1, 0)
    assert seen("spend_usd_total") == seen("budget_spent_usd", tenant="acme") == 0.00014
    assert seen("budget_held_usd", tenant="acme") == float(attempt["hold_usd"])
    assert seen("budget_limit_usd", tenant="acme", per="day", overflow="false") == 2
    assert seen("budget_limit_usd", tenant="", per="month") == 9
    assert scrape()("tokens_in_flight") == 0


def test_late_news_lowers_no_counter(books, broker, scrape):
    task_id = books.run(ask("a"))
    scrape()
    books.outcome(task_id, event="reopened", human_minutes=6)
    assert scrape()("spend_usd_total", kind="human") == 3
    books.outcome(task_id, event="corrected")
    books.run(redo_of=str(task_id))
    charge(books, "2020-03-10 12:00Z", "-0.25", task_id, kind="correction")
    charge(books, "2020-03-10 12:00Z", None, task_id, basis="unpriced")
    # The change notes every charge again, while two of them have not been counted yet.
    books.configure(timezone="Asia/Tokyo")
    seen = scrape()
    assert seen("spend_usd_total") == 3.00014
    assert seen("credits_usd_total", tier="frontier", kind="correction") == 0.25
    assert seen("unpriced_charges_total") == seen("reworked_tasks_total") == 1
    assert seen("outcomes_total", outcome="unresolved") == 1
    books.configure(timezone="UTC")
    assert api(books, broker).delete(f"/v1/tasks/{task_id}/content").status_code == 200
    assert scrape().counters() == seen.counters()


def test_a_lost_call_that_settles_late(books, scrape):
    def lose():
        books.sql("SELECT tierline.abandon_attempt(id) FROM tierline.attempts")
        assert scrape()("calls_total", state="lost") == 1

    books.during_calls = lose
    books.run(ask("a"))
    seen = scrape()
    assert seen("output_tokens_total") == 100
    assert seen("spend_usd_total") - seen("credits_usd_total") == pytest.approx(0.00014)


def test_strange_names_add_no_series_and_no_rows(books, scrape):
    rename = "UPDATE tierline.tasks SET workflow = %s WHERE id = %s"

    def strangers(numbers):
        for n in numbers:
            task_id = books.submit(ask(f"step{n}"), tenant=f"t{n}", feature=f"f{n}", key=f"k{n}")
            books.during_calls = lambda given=(f"w{n}", task_id): books.sql(rename, *given)
            books.run_queued()
            charge(books, f"20{n:02}-03-10 12:00Z", 1, task_id, tier=None, model=f"m{n}")
            charge(books, f"20{n:02}-03-10 12:00Z", 1, task_id, tier=f"tier{n}")
        fold_changes(books.database)
        return scrape(), books.value("SELECT count(*) FROM tierline.counters")

    empty = scrape()
    _, rows = strangers([0])
    seen, more_rows = strangers(range(1, 12))
    assert seen.series.keys() == empty.series.keys()
    assert more_rows == rows
    assert books.value("SELECT count(*) FROM tierline.observations") == 0
    assert seen("tasks_ended_total", workflow="other") == 12
    assert seen("spend_usd_total", tier="other") == 24


def test_a_call_that_ran_elsewhere_is_not_put_down_to_a_tier(books, scrape):
    books.run(ask("a"))
    books.sql(
        "INSERT INTO tierline.attempts SELECT copy.* FROM tierline.attempts a, "
        "jsonb_populate_record(a, jsonb_build_object('id', gen_random_uuid())) copy"
    )
    seen = scrape()
    assert [seen("output_tokens_total", tier=tier) for tier in ("cheap", "other")] == [100, 100]


def test_a_change_of_names_lowers_no_counter(books, scrape):
    with answering():
        run_flow(books, "hasty")
    books.configure(workflows=WORKFLOWS[:1])
    seen = scrape()
    assert seen("tasks_ended_total", workflow="other") == 1
    assert "hasty" not in seen.text
    books.configure(workflows=WORKFLOWS)
    assert scrape()("tasks_ended_total", workflow="other") == 1


def test_a_call_writes_one_row_and_racing_counters_count_it_once(books, broker, scrape):
    books.run(*(ask(f"step{n}") for n in range(20)))
    assert books.value("SELECT count(*) FROM tierline.observations WHERE tier IS NOT NULL") == 20
    assert books.value("SELECT count(*) FROM tierline.counters") == 0
    labels, http = Labels(books.project), api(books, broker)
    with ThreadPoolExecutor(4) as pool:
        jobs = [lambda: count_observations(books.database, labels), lambda: Scrape(http)] * 2
        list(pool.map(lambda job: job(), jobs))
    seen = scrape()
    assert (seen("calls_total"), seen("spend_usd_total")) == (20, 0.0028)


def test_workers_backlogs_and_failing_tiers(books, broker, scrape):
    tiers = {name: scripts.api_tier(name, scripts.PRICE, retries=0) for name in books.config.tiers}
    tiers["local"] = {"engine": "llama.cpp", "model": "a/b", "price": {"usd_per_hour": 1}}
    books.configure(
        tiers=tiers,
        webhooks={"desk": {"url": "http://127.0.0.1/unused", "secret_env": "SECRET"}},
        traces={"export": {"collector": {"url": "http://127.0.0.1/unused"}}},
    )
    seen = scrape()
    assert (seen("runners"), seen("model_workers"), seen("tier_failing")) == (0, 0, 0)
    with patch.object(scripts._Engine, "call", side_effect=EngineError("server_error", "No.")):
        for _ in range(5):
            books.run(ask("hard"))
    books.leases.renew([])
    broker.join_pool("local", "worker", 60)
    for tier in ("", "local", "local"):
        broker.note_start(tier)
    seen = scrape()
    assert seen("tier_failing") == seen("tier_failing", tier="frontier") == 1
    assert seen("calls_total", state="failed") == seen("webhook_backlog", webhook="desk") == 5
    spans = books.value("SELECT count(*) FROM tierline.spans")
    assert seen("export_backlog", exporter="collector") == spans > 0
    assert (seen("runners"), seen("model_workers", tier="local")) == (1, 1)
    assert (seen("runner_starts_total"), seen("model_worker_starts_total")) == (1, 2)
    broker.redis.delete("tierline:starts")
    assert scrape()("model_worker_starts_total") == 2
    broker.note_start("local")
    assert scrape()("model_worker_starts_total", tier="local") == 3


def test_a_worker_that_dies_loading_is_counted_with_no_scrape(books, broker):
    (books.folder / "broken.gguf").write_text("not a model")
    local = {"engine": "llama.cpp", "model": "broken.gguf", "price": {"usd_per_hour": 1}}
    books.run(ask("a"))
    books.configure(tiers={"cheap": local, "frontier": local})
    cores = this_processor().cores
    with pytest.raises(ConfigError):
        run_model_worker(books.project, broker, "cheap")
    assert this_processor().cores == cores
    keep_counters(books.database, broker, books.project, stopping := threading.Event())
    try:
        kept = eventually(lambda: books.sql("SELECT tier, starts FROM tierline.worker_starts"))
    finally:
        stopping.set()
    assert kept == [{"tier": "cheap", "starts": 1}]
    assert books.value("SELECT count(*) FROM tierline.observations") == 0


def test_it_needs_the_key_and_answers_while_a_source_is_away(books, broker, tmp_path):
    assert api(books, broker).get("/metrics", headers={"Authorization": ""}).status_code == 401
    no_redis = Broker(f"redis+socket://{tmp_path}/absent")
    no_postgres = Database(f"{books.database_url}_absent")
    for redis, postgres in [(0, 1), (1, 0), (0, 0), (1, 1)]:
        seen = Scrape(api(books, broker if redis else no_redis, None if postgres else no_postgres))
        assert seen("source_up", source="redis") == redis
        assert seen("source_up", source="postgres") == postgres
        assert bool(seen.counters()) == postgres
