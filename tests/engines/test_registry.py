"""An engine is one module and one line of the registry."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.engines.calls import ask
from tests.support.model_server import Raw
from tierline.base.errors import ConfigError
from tierline.engines import registry
from tierline.project.project import Project
from tierline_workers.tier_checks import print_findings

ROOT = Path(__file__).parents[2]
LOCAL = {"engine": "llama.cpp", "model": "m.gguf", "price": {"usd_per_hour": 1}}


def project_with(folder, tier):
    (folder / "tierline.yaml").write_text(yaml.safe_dump({"tiers": {"it": tier}}, sort_keys=False))
    return Project(folder)


@pytest.fixture
def config_file(monkeypatch):
    """What the registry's source makes with one more line in it."""
    line = '    "tests.support.tgi_engine:TgiTier",\n'
    source = Path(registry.__file__).read_text().replace("MODELS = (\n", f"MODELS = (\n{line}")
    exec(source, edited := {"__name__": registry.__name__})
    monkeypatch.setattr("tierline.project.project.ConfigFile", edited["ConfigFile"])
    return edited["ConfigFile"]


def test_a_new_engine_is_read_described_checked_and_called(config_file, server, tmp_path, capsys):
    with pytest.raises(ConfigError, match="did you mean 'watermark'"):
        project_with(tmp_path, server.tier(engine="tgi", watermak=True))
    assert "watermark" in config_file.model_json_schema()["$defs"]["TgiTier"]["properties"]

    project = project_with(tmp_path, server.tier(engine="tgi", watermark=True))
    server.pages["/v1/health"] = Raw(401)
    print_findings(project)
    assert "refuses the key" in json.loads(capsys.readouterr().out)[2]

    server.respond = lambda request: Raw(200, {"generated_text": request["inputs"].upper()})
    engine = project.config.remote_tiers["it"].connect(project.secrets.credentials("it"))
    assert ask(engine, "hello").text == "HELLO"
    assert server.requests[0]["parameters"]["watermark"]


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"engine": "lama"}, ":3: tiers.it.engine: should be 'llama.cpp', 'openai'"),
        ({"engine": ["openai"]}, ":3: tiers.it.engine: should be"),
        ({"engine": "openai"}, ":2: tiers.it: add `base_url`"),
        ({"threads": 0}, ":7: tiers.it.threads: should be greater than 0"),
        ({"base_ur": "x"}, ":7: unknown key 'base_ur' in tiers.it; did you mean 'base_url'?"),
        ({"dialect": "vllm"}, ":2: tiers.it: `dialect` is for the openai engine only"),
    ],
)
def test_a_mistake_in_a_tier_is_named_by_its_path_in_the_file(tmp_path, keys, says):
    with pytest.raises(ConfigError, match=re.escape(says)):
        project_with(tmp_path, LOCAL | keys)


def test_no_code_compares_an_engines_name():
    sources = [*ROOT.glob("controller/**/*.py"), *ROOT.glob("workers/**/*.py")]
    comparison = re.compile(r"""engine("\])? (==|!=|in|not in) \(?["']""")
    assert [path.name for path in sources if comparison.search(path.read_text())] == []
