import sys

import pytest
import yaml
from click.testing import CliRunner

from tests.support.cluster import migrated_database
from tierline.cli.main import cli
from tierline.db.database import Database

FLOWS = """\
from tierline import workflow

@workflow
def triage(run, ticket: dict): ...
"""


class Desk:
    """A project in the current folder, with the commands run in this process."""

    def __init__(self, folder):
        self.folder = folder
        self.write("desk_flows.py", FLOWS)
        self.policy("policy.yaml", {"route": ["local"]})
        self.configure()

    @staticmethod
    def tier(region, **keys):
        return {
            "engine": "openai",
            "model": "some-model",
            "base_url": "http://127.0.0.1:9/v1",
            "region": region,
            "price": {"input_usd_per_mtok": 1, "output_usd_per_mtok": 2},
        } | keys

    def configure(self, **keys):
        tiers = {"local": self.tier("onprem"), "frontier": self.tier("us")}
        config = {"workflows": ["desk_flows"], "tiers": tiers} | keys
        self.write("tierline.yaml", yaml.safe_dump(config, sort_keys=False))

    def policy(self, file, *rules):
        """Rule N is on line N + 2."""
        lines = [yaml.safe_dump(rule, default_flow_style=True, width=999) for rule in rules]
        head = f"name: {file.removesuffix('.yaml')}\nrules:\n"
        self.write(file, head + "".join(f"  - {line}" for line in lines))

    def write(self, file, text):
        (self.folder / file).write_text(text)

    def run(self, *arguments, status=0):
        done = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.output


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("TIERLINE_CONFIG", "TIERLINE_DATABASE_URL"):
        monkeypatch.delenv(name, raising=False)
    yield Desk(tmp_path)
    sys.modules.pop("desk_flows", None)


@pytest.fixture
def database(desk, shared_servers, monkeypatch):
    url = migrated_database(shared_servers)
    monkeypatch.setenv("TIERLINE_DATABASE_URL", url)
    database = Database(url)
    yield database
    database.close()
