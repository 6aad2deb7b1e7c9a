"""Plants secrets, provokes failures, and searches everything that a person could then see."""

import os
import re
import socket
import subprocess
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import pytest
import yaml
from click.testing import CliRunner

from tests.engines.calls import stream
from tests.support.cluster import KEY, Cluster, clean_environment, eventually
from tests.support.model_server import Answer, ModelServer, Raw, last_text, refusal
from tests.support.receiver import SECRET, Receiver
from tests.upgrade.dumps import postgres_tool
from tierline import Client
from tierline.base.errors import ConfigError, TierlineError
from tierline.base.secrets import HIDDEN, could_be_misread
from tierline.cli.main import cli
from tierline.config import environment
from tierline.dashboard.pages import SECTIONS
from tierline.db.broker import Broker
from tierline.engines.echoes import passing_on_without_key
from tierline.project.project import Project

# In no provider's shape, so that it is hidden only for being known.
PROVIDER_KEY = "Pk7qLw2ZxV9mTe4RbN8cYh3J"
EXPORTER_KEY = "Xe5uGd1KoA6sWf0QiM2vHr9B"
PASTED_KEY = "sk-proj-Zr4Tn8Wq1Lc6Vb3Xm7Kd2Hs5"
WRONG = "Wq3zKe8TbLm1Vx6RdNc4Hy9S"
BEGUN = {"model": PROVIDER_KEY, "choices": [{"delta": {"content": f"Key {PROVIDER_KEY}"}}]}
ECHOES = {
    "401": refusal(401, f"Incorrect key: {PROVIDER_KEY}"),
    "500": Raw(500, f"<p>{'x' * 280} Bearer {PROVIDER_KEY}".encode(), content_type="text/html"),
    "400": Raw(400, {"detail": [{"headers": {"authorization": PROVIDER_KEY}}]}),
    "200": Raw(200, {"error": {"message": PROVIDER_KEY}}),
    "broken stream": stream(BEGUN, {"error": {"message": PROVIDER_KEY}}),
    "cut stream": stream(BEGUN),
    "answer": Answer(f"Your key is {PROVIDER_KEY}."),
    "arguments": Answer(calls=[("connect", {PROVIDER_KEY: 1}), (PROVIDER_KEY, {})]),
    "agent": Answer(calls=[("connect", {})]),
}


def assert_hidden(secrets, texts):
    """A part is a leak too, as when a message is cut short."""
    parts = {s[at : at + 10] for s in secrets for at in range(len(s) - 9)}
    finder = re.compile("|".join(map(re.escape, parts)))
    leaks = {
        where: text[max(found.start() - 150, 0) : found.end() + 30]
        for where, text in texts.items()
        if (found := finder.search(text))
    }
    assert not leaks


@pytest.fixture(scope="module")
def models():
    with ModelServer(lambda request: ECHOES.get(last_text(request), "Done.")) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(shared_servers, models, tmp_path_factory):
    with Receiver() as receiver, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        receiver.status = 500
        config = {
            "workflows": ["careless"],
            "tiers": {"paid": models.tier(api_key_env="PROVIDER_KEY", retries=0)},
            "webhooks": {"desk": receiver.webhook("/desk")},
            "traces": {
                "prompts": True,
                "export": {"apm": {"url": nowhere, "headers_env": "APM_HEADERS"}},
            },
        }
        files = {"careless.py": Path(__file__).with_name("careless.py")}
        folder = tmp_path_factory.mktemp("project")
        cluster = Cluster(shared_servers, folder, config, [{"route": ["paid"]}], files)
        cluster.env["PROVIDER_KEY"] = PROVIDER_KEY
        cluster.env["APM_HEADERS"] = f"dataset=shop,authorization=Bearer%20{EXPORTER_KEY}"
        cluster.receiver = receiver
        with cluster:
            yield cluster


def command(cluster, line, **variables):
    with chdir(cluster.folder):
        env = cluster.env | variables
        return CliRunner().invoke(cli, line, env=env, catch_exceptions=False).output


def test_no_secret_reaches_a_log_a_row_an_answer_or_a_page(cluster, models):
    texts = {}
    for how in [*ECHOES, "workflow", "tool", "branch", "check"]:
        # Or else the tier would be passed over as failing.
        cluster.sql("DELETE FROM tierline.tier_health")
        task = cluster.run("careless", {"how": how})
        for path in ("/v1/tasks/{}", "/v1/tasks/{}/events", "/tasks/{}"):
            reply = cluster.http.get(path.format(task["id"])).raise_for_status()
            texts[f"{path} of {how}"] = reply.text
        assert HIDDEN in texts[f"/v1/tasks/{{}} of {how}"] or how == "cut stream", how
        texts[f"show of {how}"] = command(cluster, f"show {task['id']}")
    pages = [page.path for section in SECTIONS.values() for page in section if not page.under]
    for path in [*pages, "/v1/tasks", "/healthz", "/metrics"]:
        texts[path] = cluster.http.get(path).raise_for_status().text
    eventually(lambda: cluster.sql("SELECT FROM tierline.deliveries WHERE problem IS NOT NULL"))
    texts |= {line: command(cluster, line) for line in ("list", "doctor", "changes --json")}
    texts |= {name: cluster.log(name) for name in cluster.processes}
    texts["webhooks"], texts["prompts"] = str(cluster.receiver.received), str(models.requests)
    dump = [postgres_tool("pg_dump"), "--data-only", cluster.database_url]
    texts["dump"] = subprocess.run(dump, capture_output=True, text=True, check=True).stdout

    passwords = [urlsplit(url).password for url in (cluster.database_url, cluster.broker_url)]
    assert_hidden([PROVIDER_KEY, EXPORTER_KEY, SECRET, KEY, *passwords], texts)
    assert models.headers[0]["Authorization"] == f"Bearer {PROVIDER_KEY}"
    for where in ("runner", "dump", "prompts"):
        assert f"spilt {HIDDEN}" in texts[where]


@pytest.mark.parametrize(
    "login",
    [
        f"tierline:{WRONG}@",
        f"tierline:{WRONG[:11]}@{WRONG[11:]}@",
        f"tierline:{WRONG[:11]}/{WRONG[11:]}@",
        f"tierline:{WRONG[:11]}#{WRONG[11:]}@",
        f"tierline:{WRONG[:11]}%zz{WRONG[11:]}@",
        f"tierline:{WRONG}",
    ],
    ids=["wrong", "at", "slash", "hash", "percent", "no at"],
)
def test_a_wrong_or_malformed_url_is_named_but_not_shown(cluster, login):
    def with_login(url):
        return re.sub("//.*@", f"//{login}", url)

    database = {"TIERLINE_DATABASE_URL": with_login(cluster.database_url)}
    texts = {line: command(cluster, line, **database) for line in ("report", "migrate")}
    assert all("TIERLINE_DATABASE_URL" in text for text in texts.values())
    with pytest.raises(TierlineError, match="TIERLINE_BROKER_URL") as raised:
        Broker(with_login(cluster.broker_url)).ping()
    assert_hidden([WRONG], texts | {"broker": str(raised.value)})


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:p%40ss@[::1]:5432/db?sslmode=require",
        "postgresql://host:5432/db?user=me@server&password=a/b@c",
        "postgresql:///db?host=/run/postgresql",
        "redis+socket:///run/a@b/redis.sock?virtual_host=1",
        "redis://:p@ss@host",
    ],
)
def test_an_unusual_url_is_not_refused(url):
    assert not could_be_misread(url, "/?#")


@pytest.mark.parametrize(
    "mistake",
    [
        f"api_key_env: {PASTED_KEY}",
        f"api_key_env: {WRONG}",
        f"api_key_env: [{WRONG}]",
        f"api_key: {WRONG}",
        f"api_key_env: '{WRONG}",
        f"api_key_env: *{PASTED_KEY}",
        f"{PASTED_KEY}: 1",
        f"retries: {{{'x' * 30}: {PASTED_KEY}}}",
        f"retries: https://me:{WRONG}@host",
    ],
    ids=range(9),
)
def test_a_secret_in_the_config_is_not_repeated(models, tmp_path, mistake):
    tier = yaml.safe_dump({"tiers": {"paid": models.tier()}})
    (tmp_path / "tierline.yaml").write_text(f"{tier}    {mistake}\n")
    with pytest.raises(ConfigError, match=r"tierline.yaml:\d+") as raised:
        Project(tmp_path).secrets.check()
    assert_hidden([PASTED_KEY, WRONG], {"error": str(raised.value)})


@pytest.mark.parametrize("size", [1, 5, 100])
def test_a_draft_never_holds_the_key_however_it_is_split(size):
    text, pieces = f"Pk P{PROVIDER_KEY}{PROVIDER_KEY} Pk7.", []
    write = passing_on_without_key(pieces.append, PROVIDER_KEY)
    for start in range(0, len(text), size):
        write(text[start : start + size])
    assert "".join(pieces) == f"Pk P{HIDDEN}{HIDDEN} Pk7."


def test_the_admin_key_of_tierline_up_goes_to_no_other_host(tmp_path):
    (tmp_path / ".tierline").mkdir()
    environment.save_settings(tmp_path / ".tierline", {environment.ADMIN_KEY: KEY})
    with chdir(tmp_path), patch.dict(os.environ, clean_environment(), clear=True):
        with Client("http://localhost:8420") as client:
            assert client._http.headers["Authorization"] == f"Bearer {KEY}"
        with pytest.raises(TierlineError, match="there is no key"):
            Client("https://elsewhere.invalid")
