"""Each mistake in a project gets one line with its place, cause and fix."""

import socket
from contextlib import chdir

import pytest
from click.testing import CliRunner

from tests.support.cluster import run_cli
from tierline.base.errors import ConfigError, Unavailable
from tierline.cli.main import cli
from tierline.config.environment import setting
from tierline.config.yaml_file import YamlFile
from tierline.engines.registry import ConfigFile
from tierline.local.servers import discard

CONFIG = """\
workflows: [flows]
policy: policy.yaml
tiers:
  remote:
    engine: openai
    model: some-model
    base_url: https://llm.example.com/v1
    price:
      input_usd_per_mtok: 2
      output_usd_per_mtok: 8
budgets:
  - {per: month, usd: 500}
runner: {threads: 4}
"""
POLICY = """\
name: test
rules:
  - when:
      input_tokens: {max: 8000}
    route: [remote]
  - route:
      - remote
"""
FLOWS = """\
from tierline import workflow

@workflow(version=1)
def echo(run, text: str):
    return text
"""
PRICE = "    price:\n      input_usd_per_mtok: 2\n      output_usd_per_mtok: 8\n"
LOCAL = "  local:\n    engine: llama.cpp\n    model: absent.gguf\n    price: {usd_per_hour: 1}\n"
C, P, F = "tierline.yaml", "policy.yaml", "flows.py"

# The file, what is replaced and by what; then the place, cause and fix that must be printed.
MISTAKES = {
    "top key": (C, "budgets", "budgest", f"{C}:11", "unknown key 'budgest'", "mean 'budgets'"),
    "tier key": (C, "engine", "engin", f"{C}:5", "'engin' in tiers.remote", "mean 'engine'"),
    "price key": (C, "output_usd", "ouput_usd", f"{C}:10", "'ouput_", "'output_usd_per_mtok'?"),
    "key in a list": (C, "per:", "pre:", f"{C}:12", "'pre' in budgets[0]", "mean 'per'"),
    "policy key": (P, "rules", "rule", f"{P}:2", "unknown key 'rule'", "mean 'rules'"),
    "rule key": (P, "- route", "- rout", f"{P}:6", "'rout' in rules[1]", "mean 'route'"),
    "condition": (P, "input_tokens", "input_token", f"{P}:4", "'input_token'", "'input_tokens'?"),
    "range key": (P, "max:", "maxx:", f"{P}:4", "unknown key 'maxx'", "mean 'max'"),
    "number as a name": (P, "input_tokens: {max: 8000}", "tenant: 7", f"{P}:4", "not 7", "quotes"),
    "Norway": (C, "budgets:", "residency: {pii: [no]}\nbudgets:", f"{C}:11", "False", "quotes"),
    "bad YAML": (C, "    model", "\tmodel", f"{C}:6", "not valid YAML", "spaces, not tabs"),
    "repeated key": (C, "runner", "policy", f"{C}:13", "'policy' is given twice", "keep one"),
    "no price": (C, PRICE, "", f"{C}:4", "has no price", "add `price:`"),
    "unknown tier": (P, "- remote", "- remot", f"{P}:7", "tier 'remot'", "mean 'remote'"),
    "no policy": (C, "policy.yaml", "other.yaml", f"{C}:2", "no file other.yaml", "create it"),
}
# These import the project's code, so each needs a process of its own.
MISTAKES_AFTER_IMPORT = {
    "no module": (C, "[flows]", "[flow]", f"{C}:1", "no module 'flow'", "name a Python file"),
    "syntax error": (F, "str):", "str)", f"{F}:4", "SyntaxError", "expected ':'"),
    "failed import": (F, "\n\n@", "\nimport absent\n@", f"{F}:2", "cannot load", "'absent'"),
    "no model": (C, "tiers:\n", f"tiers:\n{LOCAL}", f"{C}:6", "does not exist", "set model"),
    "no key": (
        *(C, PRICE, f"    api_key_env: TIERLINE_UNSET_KEY\n{PRICE}"),
        *(f"{C}:8", "TIERLINE_UNSET_KEY is not set", "export it"),
    ),
}


@pytest.fixture
def project(tmp_path):
    for name, content in ((C, CONFIG), (P, POLICY), (F, FLOWS)):
        (tmp_path / name).write_text(content)
    yield tmp_path
    discard(tmp_path / ".tierline")


def refusal_of_up(project, port=0):
    result = run_cli("up", "--port", port, cwd=project, timeout=120)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    return line


def refusal_of_up_in_this_process(project):
    with chdir(project):
        result = CliRunner().invoke(
            cli, ["up", "--port", "0"], env={"TIERLINE_CONFIG": None}, catch_exceptions=False
        )
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("mistake", MISTAKES | MISTAKES_AFTER_IMPORT)
def test_up_names_the_place_the_cause_and_the_fix(project, mistake):
    name, right, wrong, place, cause, fix = (MISTAKES | MISTAKES_AFTER_IMPORT)[mistake]
    path = project / name
    path.write_text(path.read_text().replace(right, wrong, 1))
    line = (refusal_of_up_in_this_process if mistake in MISTAKES else refusal_of_up)(project)
    assert f"{place}: " in line
    assert fix in line.partition(cause)[2]


def test_up_names_a_port_in_use(project):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        line = refusal_of_up(project, port)
    assert f"port {port} is in use" in line
    assert "--port" in line


def test_a_command_outside_a_project_is_not_told_to_start_one(tmp_path, monkeypatch):
    monkeypatch.delenv("TIERLINE_URL", raising=False)
    with pytest.raises(Unavailable, match=r"there is no .*tierline.yaml here"):
        setting("TIERLINE_URL", tmp_path)


def read(tmp_path, content):
    path = tmp_path / C
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return YamlFile(path).parse(ConfigFile)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert read(tmp_path, CONFIG.replace("\n", "\r\n").encode(encoding)) == read(tmp_path, CONFIG)


@pytest.mark.parametrize(
    ("right", "wrong", "says"),
    [
        (b"[flows]", b"[flows", ":1: not valid YAML"),
        (b"some-model", b'"some-model', ":6: not valid YAML"),
        (b"model: some", b"model some", ":6: not valid YAML"),
        (b"policy: ", b"policy:\xc2\xa0", ":2: it has a no-break space"),
        (b"some-model", b"caf\xe9", ":6: not UTF-8 text"),
        (b"some-model", b"some\x1bmodel", ":6: it has a control character"),
        (b"usd: 500", b"usd: 1,500", ":12: unknown key '500' in budgets[0]; write numbers with no"),
        (b"mtok: 8", b"mtok: 8,5", ":10: tiers.remote.price.output_usd_per_mtok: should be"),
        (b"    model", b"    engine: openai\n    model", ":6: 'engine' is given twice"),
        pytest.param(b"[flows]", b"[" * 600, ": it is nested too deeply", id="deep"),
        pytest.param(CONFIG.encode(), b"", ":1: expected lines of `key: value`", id="empty"),
    ],
)
def test_a_slip_in_yaml_is_named_where_it_was_made(tmp_path, right, wrong, says):
    with pytest.raises(ConfigError) as refusal:
        read(tmp_path, CONFIG.encode().replace(right, wrong))
    assert f"{C}{says}" in str(refusal.value)
