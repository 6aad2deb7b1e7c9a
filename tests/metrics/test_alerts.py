import re
import shlex
import shutil
import subprocess
from itertools import count
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from tests.metrics.promtool import find_promtool
from tests.metrics.scraping import Scrape, api, open_broker
from tests.support import manual
from tests.support.books import Books, ask
from tierline.cli.main import cli

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "compose" / "prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
MANUAL = manual.read("operators/monitoring")
TIER, FLOW = {"tier": "local"}, {"workflow": "triage"}
_numbers = count()


def case(alert, fires, series, labels=(), step_min=1, at_min=90):
    """A deployment of its own, in which two replicas give each series. No other alert may fire."""
    job = f"tierline-{alert}-{next(_numbers)}"
    labels = dict(labels) | {"job": job}

    def selector(name, instance):
        name, _, more = name.partition(" ")
        own = labels | dict(pair.split("=") for pair in more.split())
        pairs = ",".join(f'{k}="{v}"' for k, v in (own | {"instance": instance}).items())
        return f"{name if name == 'up' else 'tierline_' + name}{{{pairs}}}"

    named = labels | {"alertname": f"Tierline{alert}", "alertstate": "firing"}
    named |= ALERTS[named["alertname"]]["labels"]
    firing = "ALERTS{" + ",".join(f'{k}="{v}"' for k, v in named.items()) + "}"
    return {
        "interval": f"{step_min}m",
        "input_series": [
            {"series": selector(name, instance), "values": values}
            for name, values in series.items()
            for instance in "ab"
        ],
        "promql_expr_test": [
            {
                "expr": f'ALERTS{{alertstate="firing",job="{job}"}}',
                "eval_time": f"{at_min}m",
                "exp_samples": [{"labels": firing, "value": 1}] if fires else [],
            }
        ],
    }


def rising(before, after, steps=60, more=30):
    """A counter that rises by `before` at each step, and later by `after`."""
    return f"0+{before}x{steps} {before * steps + after}+{after}x{more - 1}"


def first_token(fires, calls, before_s, after_s, labels=TIER):
    seconds = rising(calls * before_s, calls * after_s)
    series = {"first_token_seconds_sum": seconds, "first_token_seconds_count": rising(calls, calls)}
    return case("FirstTokenDoubled", fires, series, labels)


def decoding(fires, tokens, seconds):
    series = {"decode_tokens_total": rising(*tokens), "decode_seconds_total": rising(*seconds)}
    return case("TokensPerSecondFell", fires, series, TIER)


def quality(fires, resolved, unresolved):
    series = {
        "outcomes_total outcome=resolved": rising(*resolved, steps=12, more=10),
        "outcomes_total outcome=unresolved": rising(*unresolved, steps=12, more=10),
    }
    return case("QualityFell", fires, series, FLOW, step_min=30, at_min=660)


def rework(fires, completed, reworked):
    series = {
        "tasks_ended_total state=completed": rising(*completed, steps=24, more=26),
        "reworked_tasks_total": rising(*reworked, steps=24, more=26),
    }
    return case("ReworkRose", fires, series, FLOW, step_min=60, at_min=3000)


def schema(fires, accepted, errors):
    series = {"calls_total state=accepted": rising(*accepted)}
    series["calls_total state=rejected"] = series["schema_errors_total"] = rising(*errors)
    return case("SchemaErrorsRose", fires, series, TIER)


def latency(fires, tasks, breached):
    series = {
        "latency_budgeted_tasks_total": rising(tasks, tasks),
        "latency_allowed_breaches_total": rising(tasks / 20, tasks / 20),
        "latency_breached_tasks_total": rising(breached, breached),
    }
    return case("LatencyTargetMissed", fires, series, FLOW)


def cap(fires, spent, limit, doubtful=None):
    series = {"budget_spent_usd": f"{spent}x90", "budget_limit_usd": f"{limit}x90"}
    series |= {} if doubtful is None else {"budget_doubtful_usd": f"{doubtful}x90"}
    return case("CapNearlyUsed", fires, series, {"tenant": "acme", "per": "day"})


def failing(fires, failures):
    series = {"tier_failing": "1x90", "calls_total state=failed": failures}
    return case("TierFailing", fires, series, TIER)


def raised(fires, values, cause="canary"):
    return case("QualityAlertRaised", fires, {"quality_alerts_total": values}, {"cause": cause})


def cases():
    yield first_token(True, 10, 0.4, 0.85)
    yield first_token(False, 10, 0.4, 0.7)
    yield first_token(False, 10, 0.01, 0.05)
    yield first_token(False, 0, 0, 0)
    yield first_token(False, 10, 0.4, 0.85, {"tier": "other"})
    # Too few calls, though enough if both replicas were counted.
    yield first_token(False, 1.8, 0.4, 4)
    one_slow_call = {"first_token_seconds_sum": "0+4x78 500+4x11"}
    one_slow_call["first_token_seconds_count"] = "0+10x90"
    yield case("FirstTokenDoubled", False, one_slow_call, TIER)
    yield decoding(True, (1000, 600), (20, 20))
    yield decoding(False, (1000, 800), (20, 20))
    # Less traffic at the same speed, none, and very little.
    yield decoding(False, (1000, 250), (20, 5))
    yield decoding(False, (1000, 0), (20, 0))
    yield decoding(False, (1000, 10), (20, 2))
    yield case("WorkerCrashLooping", True, {"model_worker_starts_total": rising(0, 2)}, TIER)
    every_five_minutes = " ".join(str(minute // 5) for minute in range(91))
    yield case("WorkerCrashLooping", True, {"runner_starts_total": every_five_minutes})
    yield case("WorkerCrashLooping", False, {"runner_starts_total": "40x80 50+10x3 80x6"})
    yield case("WorkerCrashLooping", False, {"model_worker_starts_total": "9x90"}, TIER)
    yield quality(True, (90, 70), (10, 30))
    yield quality(False, (90, 85), (10, 15))
    yield quality(False, (90, 7), (10, 3))
    yield quality(False, (90, 0), (10, 3))
    yield quality(False, (90, 0), (10, 0))
    for cause in ("drift", "canary", "eval"):
        yield raised(True, "0x89 1", cause)
    yield raised(True, "3x40 4x49")
    yield raised(False, "3x20 4x69")
    yield raised(False, "3x90")
    # Raised while the API was being replaced, so that no one series shows the rise.
    replaced = raised(True, "0x70 stale")
    replaced["input_series"][1]["values"] = "_x80 1x10"
    yield replaced
    yield rework(True, (20, 20), (1, 3))
    yield rework(False, (20, 20), (3, 3))
    yield rework(False, (20, 1.5), (1, 1))
    yield schema(True, (99, 90), (1, 10))
    yield schema(True, (0, 90), (0, 10))
    yield schema(False, (90, 90), (10, 10))
    yield schema(False, (1, 0.5), (0, 0.5))
    yield latency(True, 10, 1)
    yield latency(False, 10, 0.4)
    yield latency(False, 0.25, 0.25)
    yield cap(True, 91, 100)
    yield cap(True, 60, 100, doubtful=31)
    yield cap(False, 60, 100)
    yield cap(False, 1, 0)
    yield case("NoRunner", True, {"runners": "2x80 0x9", "queued_tasks": "1x90"})
    yield case("NoRunner", False, {"runners": "0x90", "queued_tasks": "0x90"})
    yield case("NoRunner", False, {"runners": "2x88 0x1", "queued_tasks": "1x90"})
    yield case("NoModelWorker", True, {"model_workers": "1x80 0x9"}, TIER)
    yield case("NoModelWorker", False, {"model_workers": "1x90"}, TIER)
    yield failing(True, rising(0, 2))
    yield failing(False, "5x90")
    yield case("BacklogStuck", True, {"export_backlog": "0+500x90"}, {"exporter": "collector"})
    yield case("BacklogStuck", True, {"webhook_backlog": "0+5x90"}, {"webhook": "desk"})
    yield case("BacklogStuck", False, {"webhook_backlog": "900 0 " * 46}, {"webhook": "desk"})
    yield case("MetricsUnreadable", True, {"source_up": "1x80 0x9"}, {"source": "redis"})
    yield case("MetricsUnreadable", True, {"up": "1x80 0x9"})
    one_replica_is_down = case("MetricsUnreadable", False, {"up": "1x90"})
    one_replica_is_down["input_series"][0]["values"] = "0x90"
    yield one_replica_is_down


@pytest.fixture(scope="module")
def promtool(tmp_path_factory):
    program = find_promtool(tmp_path_factory.mktemp("promtool"))

    def run(*arguments, given=None):
        done = subprocess.run([program, *arguments], input=given, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.fixture(scope="module")
def exported(shared_servers, tmp_path_factory):
    unused = {"url": "http://127.0.0.1/unused"}
    with Books(shared_servers, tmp_path_factory.mktemp("exported")) as books:
        books.run(ask("a"), tenant='a "quoted"\\name')
        local = {"engine": "llama.cpp", "model": "a/b", "price": {"usd_per_hour": 1}}
        books.configure(
            tiers={"cheap": local, "frontier": local},
            budgets=[{"tenant": 'a "quoted"\\name', "per": "day", "usd": 1}],
            webhooks={"desk": unused | {"secret_env": "SECRET"}},
            traces={"export": {"collector": unused}},
        )
        return Scrape(api(books, open_broker(shared_servers)))


def test_promtool_accepts_the_rules_the_config_and_real_metrics(promtool, exported, tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    (tmp_path / "metrics-key").write_text("key")
    promtool("check", "rules", tmp_path / "alerts.yaml")
    promtool("check", "config", tmp_path / "prometheus.yaml")
    promtool("check", "metrics", given=exported.text)


def test_each_alert_fires_when_it_should_and_only_then(promtool, tmp_path):
    groups = {}
    for given in cases():
        # One database for many cases, since promtool is slow to make one.
        group = groups.setdefault(given.pop("interval"), {key: [] for key in given})
        for key, items in given.items():
            group[key] += items
    expected = str([t["exp_samples"] for g in groups.values() for t in g["promql_expr_test"]])
    assert [name for name in ALERTS if name not in expected] == []
    for step, group in groups.items():
        file = {"rule_files": [str(FOLDER / "alerts.yaml")], "evaluation_interval": step}
        file["tests"] = [group | {"interval": step}]
        (tmp_path / "cases.yaml").write_text(yaml.safe_dump(file))
        promtool("test", "rules", tmp_path / "cases.yaml")


def test_the_manuals_queries_are_valid(promtool, exported, tmp_path):
    [queries] = manual.blocks("operators/monitoring", "promql")
    assert set(re.findall(r"tierline_\w+", queries)) <= {sample.name for sample in exported.samples}
    rules = [{"record": f"q{n}", "expr": query} for n, query in enumerate(queries.splitlines())]
    (tmp_path / "q.yaml").write_text(yaml.safe_dump({"groups": [{"name": "q", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "q.yaml")


def test_rules_name_only_what_is_exported(exported):
    recorded = {rule.get("record") for rule in RULES}
    for rule in RULES:
        grouped_by = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", rule["expr"]))))
        labels = {"job"}
        for name, label, pattern in re.findall(
            r'([\w:]*tierline_[\w:]+)(?:\{(\w+)=~?"(.*?)"\})?', rule["expr"]
        ):
            samples = [sample for sample in exported.samples if sample.name == name]
            assert samples or name in recorded, name
            labels.update(*(sample.labels for sample in samples))
            for value in pattern.split("|") if label else ():
                assert value in {sample.labels[label] for sample in samples}
        assert grouped_by <= labels, rule


def test_the_manual_has_every_metric_and_a_runbook_for_each_alert(exported):
    names = {f.name + "_total" * (f.type == "counter") for f in exported.families}
    table = manual.read("reference/api", "Metrics")
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.M)))
    assert {f"tierline_{name}" for name in listed} == names
    assert re.findall(r"^### (Tierline\w+)", MANUAL, re.M) == list(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook_url"] == f"docs/operators/monitoring.md#{name.lower()}"
    for command in set(re.findall(r"`tierline ([^`]+)`", MANUAL)):
        done = CliRunner().invoke(cli, [*shlex.split(command), "--help"])
        assert done.exit_code == 0, (command, done.output)
