import json
import shlex
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support import manual
from tests.support.books import Books, api_tier, ask
from tests.support.model_server import PRICE
from tierline.cli.main import cli
from tierline.planning import sample
from tierline.planning.inputs import GROUPS

MANUAL = manual.read("reference/commands", "tierline plan")
STORED, FROM_FLAGS = (
    [shlex.split(line)[2:] for line in block.splitlines()]
    for block in manual.blocks("finance/hardware", "sh", "CPU, GPU or API?")
)
TIMING = {"queue_ms": 0, "network_ms": 0, "first_token_ms": 500, "inference_ms": 1500}


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """The command, with no config and no database."""
    monkeypatch.chdir(tmp_path)
    for name in ("TIERLINE_CONFIG", "TIERLINE_DATABASE_URL"):
        monkeypatch.delenv(name, raising=False)
    return lambda *flags: CliRunner().invoke(cli, ["plan", *flags], catch_exceptions=False)


def figures(done):
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def option(plan, name, step="this step"):
    return next(row for row in plan["options"] if (row["step"], row["option"]) == (step, name))


def origin(plan, name, about):
    [row] = (r for r in plan["assumptions"] if r["input"] == name and r["about"] == about)
    return row["value"], row["source"]


def test_1040_against_100_a_month_pays_back_in_the_11th_month(alone):
    assert "never (without people's time, in the 11th month)" in alone(*FROM_FLAGS[0]).stdout
    plan = figures(alone(*FROM_FLAGS[0], "--cpu-ops-hours", "0", "--cpu-quality", "1", "--json"))
    assert plan["total"]["payback_month"] == 11
    assert plan["verdict"] == "Move to CPU: $28.89 a month, against $100.00 all on the API."


def test_10_at_once_of_150_tokens_at_20_a_second_in_5_s_need_15_instances(alone):
    plan = figures(alone(*FROM_FLAGS[1], "--json"))
    cpu = option(plan, "cpu")
    assert (cpu["instances"], cpu["instances_with_prefill"]) == (15, 20)
    assert "over the target of 5 s" in cpu["ruled_out"]
    assert origin(plan, "cpu-tokens-per-s", "cpu") == (20, "given")
    assert origin(plan, "cpu-prefill-tokens-per-s", "cpu") == (200, "example")


def test_no_traffic_stays_on_the_api(alone):
    plan = figures(alone("--calls-per-month", "0", "--json"))
    assert plan["verdict"].startswith("Stay on the API")
    assert option(plan, "cpu")["break_even_calls_per_month"] == 256_000


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "To plan from flags alone"),
        ("--calls-per-month nan", "`calls-per-month` cannot be 'nan'"),
        ("--calls-per-month 1,5", "with a point for decimals"),
        ("--input-tokens 1 --cpu-tokens-per-s 0", "a number from 0.001"),
        ("--input-tokens 1 --quality-bar 90", "such as 0.9 or 90%"),
        ("--input-tokens 1 --latency-target 0s", "a time above zero"),
        ("--p95-context-tokens 10 --p95-output-tokens 20", "prompt and output together"),
        ("--calls-per-month 0 --api-usd-per-month 5", "no calls cannot make a bill"),
        ("--calls-per-month 1e12 --cpu-usd-per-hour 1e12", "check their units"),
        ("--input-tokens 1 --bench missing.json", "cannot read missing.json"),
    ],
)
def test_bad_input_names_the_fix(alone, flags, words):
    done = alone(*flags.split())
    assert done.exit_code == 1
    assert words in done.stderr


def test_speeds_come_from_a_bench_result(alone):
    runs = [
        {"threads": n, "prefill_tokens_per_s": 400.0 * n, "decode_tokens_per_s": 20.0 * n}
        for n in (1, 2, 4)
    ]
    model = {"tier": None, "engine": "llama.cpp", "model": "m", "knee_threads": 2, "runs": runs}
    Path("bench.json").write_text(json.dumps({"models": [model]}), encoding="utf-16")
    plan = figures(alone("--input-tokens", "400", "--bench", "bench.json", "--json"))
    assert origin(plan, "cpu-tokens-per-s", "m") == (40, "bench")
    assert option(plan, "m")["one_request_ms"] == 1000 + 2500


def test_the_manual_names_every_input():
    for each in (each for group in GROUPS.values() for each in group):
        assert f"`--{each.name} " in MANUAL


@pytest.fixture(scope="module")
def books(shared_servers, tmp_path_factory):
    """25 tasks over ten days. Six begin together, and one answer in five escalates."""
    tiers = {"box": api_tier("small", {"usd_per_hour": "0.1"}), "frontier": api_tier("big", PRICE)}
    rules = [
        {"when": {"step": "hard"}, "route": ["frontier"], "repairs": 0},
        {"route": ["box", "frontier"], "repairs": 0},
    ]
    with Books(shared_servers, tmp_path_factory.mktemp("plan"), rules, tiers=tiers) as books:
        assert "no traffic" in books.cli("plan").stdout
        for n in range(25):
            easy = ask("easy", (100 * (n + 1), 51), ["box"] * (n % 5 == 0), timing=TIMING)
            task_id = books.submit(easy, ask("hard", cached=500), workflow="hurried")
            hours = 144 if 0 < n <= 6 else 240 - 9 * n
            books.sql(
                "UPDATE tierline.tasks SET submitted_at = date_trunc('second', now()) - %s * "
                "interval '1h' WHERE id = %s",
                *(hours, task_id),
            )
        books.run_queued()
        books.sql(
            """
            UPDATE tierline.attempts a SET (started_at, finished_at) = (
                SELECT at, at + interval '3 s' FROM (
                    SELECT t.submitted_at + interval '4 s' * (SELECT count(*) FROM tierline.attempts
                        WHERE task_id = t.id AND started_at < a.started_at) AS at
                    FROM tierline.tasks t WHERE id = a.task_id) moved)
            """
        )
        yield books


def test_stored_traffic_gives_the_five_numbers_and_the_speeds(books):
    assert "Stay on the API" in books.cli("plan", *STORED[0]).stdout
    assert figures(books.cli("plan", *STORED[1]))["steps"][0]["latency_target_ms"] == 2000
    plan = figures(books.cli("plan", "--json"))
    easy = plan["steps"][0]
    assert easy["calls_per_month"] == round(25 / 10 * 730 / 24)
    assert (easy["p95_context_tokens"], easy["p95_output_tokens"]) == (2451, 51)
    assert (easy["peak_concurrency"], easy["latency_target_ms"]) == (6, 6000)
    assert origin(plan, "gpu-tokens-per-s", "box for hurried/easy") == (50, "measured")
    assert origin(plan, "gpu-prefill-tokens-per-s", "box for hurried/easy") == (2600, "measured")
    assert origin(plan, "rejected-share", "box for hurried/easy") == (0.2, "measured")
    box, api = (option(plan, name, "hurried/easy") for name in ("box", "frontier"))
    assert (box["quality"], api["quality"]) == (0.8, None)
    assert (box["hardware_usd"], box["people_usd"]) == ("146.00", "480.00")
    assert float(box["token_usd"]) == pytest.approx(float(api["token_usd"]) / 5, abs=1e-6)
    charged_usd = books.value("SELECT sum(cost_usd) FROM finance.charges WHERE step = 'hard'")
    planned_usd = Decimal(option(plan, "frontier", "hurried/hard")["token_usd"])
    assert planned_usd == pytest.approx(charged_usd * 730 / 240, rel=Decimal("0.001"))
    assert any("10 days of traffic is scaled to a month" in text for text in plan["warnings"])


@pytest.mark.parametrize("most_counted", [1000, 5])
def test_a_sample_finds_the_burst(books, monkeypatch, most_counted):
    monkeypatch.setattr(sample, "MOST_SPREAD_CALLS", 10)
    monkeypatch.setattr(sample, "MOST_BUSY_CALLS", 10)
    monkeypatch.setattr(sample, "MOST_COUNTED_CALLS", most_counted)
    plan = figures(books.cli("plan", "--json"))
    assert "lower bound" in plan["traffic"]["sample"]
    assert plan["steps"][0]["peak_concurrency"] == 6


def test_flags_change_a_stored_step(books):
    plan = figures(books.cli("plan", "--step", "easy", "--calls-per-month", "1,000,000", "--json"))
    assert plan["steps"][0]["answer"] == "Stay on GPU (box)"
    assert "did you mean 'hurried/easy'" in books.cli("plan", "--step", "hurried/esy").stderr
    assert "say which" in books.cli("plan", "--from", "stored", "--calls-per-month", "5").stderr


def test_labels_give_accuracy_but_complaints_do_not(books):
    for n, task in enumerate(books.sql("SELECT task_id FROM finance.tasks")):
        # On free text, true and false are verdicts on the answer.
        label = ("The answer to hard.", True)[n % 2] if n >= 3 else ("Another.", False)[n % 2]
        books.outcome(task["task_id"], step="hard", label=label, source="sample")
        books.outcome(task["task_id"], step="easy", label="Another.", source="complaint")
    with_nul = {"messages": [{"role": "user", "content": "a\x00b"}]}
    books.sql("UPDATE tierline.steps SET request = %s WHERE name = 'hard'", json.dumps(with_nul))
    plan = figures(books.cli("plan", "--json"))
    assert option(plan, "frontier", "hurried/hard")["quality"] == 22 / 25
    assert option(plan, "box", "hurried/easy")["quality"] == 0.8


def test_unpriced_charges_are_neither_free_nor_hidden(books):
    before = figures(books.cli("plan", "--step", "hard", "--json"))
    for query in (
        "SET session_replication_role = replica",
        "UPDATE tierline.charges SET basis = 'unpriced', cost_usd = NULL, input_tokens = NULL, "
        "cached_input_tokens = NULL, output_tokens = NULL "
        "WHERE id IN (SELECT id FROM tierline.charges WHERE step = 'hard' LIMIT 5)",
        "RESET session_replication_role",
    ):
        books.sql(query)
    after = figures(books.cli("plan", "--step", "hard", "--json"))
    assert any("5 charges have no price" in text for text in after["warnings"])
    assert float(after["total"]["monthly_usd"]) == pytest.approx(
        float(before["total"]["monthly_usd"]), rel=0.001
    )


def test_the_rules_floor_and_residency_decide(shared_servers, tmp_path):
    tiers = {
        "box": api_tier("small", {"usd_per_hour": 1}, region="onprem"),
        "frontier": api_tier("big", PRICE, region="us"),
    }
    rules = [{"route": ["box", "frontier"], "floor": {"min_accuracy": 0.9}}]
    config = {"tiers": tiers, "residency": {"pii": ["onprem"]}}
    with Books(shared_servers, tmp_path, rules, **config) as books:
        books.run(ask("private", timing=TIMING), data_class="pii")
        plan = figures(books.cli("plan", "--json"))
    assert "may not go to region us" in option(plan, "frontier", "scripted/private")["ruled_out"]
    assert (plan["steps"][0]["option"], plan["steps"][0]["quality_bar"]) == ("box", 0.9)


def test_a_configs_shared_machine_and_learned_tier_are_options(alone):
    tiers = {
        "learned": {"engine": "learned", "model": "e", "machine": "box"},
        "local": {"engine": "llama.cpp", "model": "m", "machine": "box", "instances": 4},
    }
    machines = {"box": {"price": {"purchase_usd": 2400, "lifetime_years": 2}}}
    Path("tierline.yaml").write_text(json.dumps({"tiers": tiers, "machines": machines}))
    plan = figures(alone("--peak-concurrency", "8", "--json"))
    local = option(plan, "local")
    assert (local["instances_with_prefill"], local["hardware_usd"]) == (1, "100.00")
    assert option(plan, "learned")["instances"] is None
    assert origin(plan, "cpu-slots", "local") == (4, "config")
