"""`tierline bench`, its arithmetic, and what the command line loads at its start."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from tests.support import manual
from tests.support.cluster import SMALL_MODEL, run_cli
from tests.support.pools import EMBEDDING_MODEL
from tierline.engines.registry import ConfigFile
from tierline_workers.model_worker.bench import Choice, enough_threads, fit_together, thread_counts

[EXAMPLE] = manual.blocks("engineers/models", "yaml", "Size the pool")
HEAVY = {"celery", "fastapi", "httpx2", "llama_cpp", "numpy", "openai", "opentelemetry", "psutil"}
HEAVY |= {"psycopg", "pydantic", "redis", "rich", "sqlalchemy", "tierline_workers", "yaml"}


def test_help_imports_nothing_heavy():
    argv = [sys.executable, "-X", "importtime", "-m", "tierline", "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)[\w.]*$", done.stderr, re.M))
    assert "bench" in done.stdout and "click" in imported
    assert not imported & HEAVY


def test_the_fewest_threads_near_the_best_are_enough():
    assert enough_threads({1: 800, 2: 420, 4: 215, 6: 200, 8: 230}) == 4
    assert enough_threads({1: 100, 2: 140}) == 1
    assert [thread_counts(cores) for cores in (1, 14)] == [[1], [1, 2, 3, 4, 6, 8, 12, 14]]


def test_threads_are_cut_until_the_tiers_fit_together():
    wanted = [Choice(8, 2), Choice(4, 1), Choice(1, 1)]
    assert fit_together(wanted, 32) == wanted
    assert fit_together(wanted, 16) == [Choice(5, 2), Choice(4, 1), Choice(1, 1)]
    assert fit_together(wanted, 2) == [Choice(1, 2), Choice(1, 1), Choice(1, 1)]


def test_it_times_the_manuals_tier(tmp_path):
    (tmp_path / "tierline.yaml").write_text(re.sub(r"model: \S+", f"model: {SMALL_MODEL}", EXAMPLE))
    done = run_cli("bench", "--tier", "local", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    [model] = result["models"]
    assert result["spare_cores"] == result["cores"] - model["threads"] * model["instances"]
    assert model["runs"][-1]["threads"] == result["cores"]
    for run in model["runs"]:
        # A prompt that was remembered from the try before would not count.
        assert run["input_tokens"] > 200
        assert run["step_ms"] == pytest.approx(
            run["first_token_ms"] + 31_000 / run["decode_tokens_per_s"], rel=0.1
        )


def test_its_advice_for_a_named_model_is_a_config(tmp_path):
    done = run_cli("bench", "--model", EMBEDDING_MODEL, cwd=tmp_path)
    assert "enough" in done.stdout, done.stderr
    tier = yaml.safe_load(done.stdout.split("\n\n")[2])["tiers"]["learned"]
    config = ConfigFile.model_validate({"tiers": {"it": tier | {"price": {"usd_per_hour": 1}}}})
    assert (config.tiers["it"].engine, config.tiers["it"].threads) == ("learned", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tier", "locl"], "'locl' is not a llama.cpp or learned tier"),
        (["--tier", "local", "--model", "x.gguf"], "not both"),
        (["--model", "missing.gguf"], "missing.gguf"),
    ],
)
def test_mistakes_are_named(tmp_path, flags, message):
    (tmp_path / "tierline.yaml").write_text(EXAMPLE)
    done = run_cli("bench", *flags, cwd=tmp_path)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr
