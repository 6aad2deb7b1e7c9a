import pytest
from click.testing import CliRunner

from tests.support.cluster import migrated_database
from tierline.cli.main import cli
from tierline.config import environment
from tierline.db.database import Database
from tierline.project.project import Project
from tierline.server.startup import publish

CONFIG = """
workflows: [imported_flows]
timezone: Europe/Berlin
human_usd_per_hour: 60
tiers:
  unused:
    engine: openai
    model: m
    base_url: http://127.0.0.1:1/v1
    region: eu
    price: {input_usd_per_mtok: 1, output_usd_per_mtok: 1}
"""
WORKFLOWS = """
from tierline import workflow

@workflow
def triage(run, text: str):
    return text
"""


@pytest.fixture(scope="module")
def database(shared_servers, project):
    database = Database(migrated_database(shared_servers))
    publish(database, project)
    yield database
    database.close()


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imports")
    (folder / "tierline.yaml").write_text(CONFIG)
    (folder / "policy.yaml").write_text("{name: test, rules: [{route: [unused]}]}")
    (folder / "imported_flows.py").write_text(WORKFLOWS)
    return Project(folder / "tierline.yaml")


@pytest.fixture
def tierline(database, project, monkeypatch, tmp_path):
    """Runs a command in this process. `file` is saved, and its name given last."""
    monkeypatch.setenv(environment.CONFIG, str(project.path))
    # One pool for all, where each command would leave its own open.
    for module in ("outcomes", "rates"):
        monkeypatch.setattr(f"tierline.cli.finance.{module}.open_database", lambda: database)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, file=None, name="in.csv"):
        if file is not None:
            (tmp_path / name).write_bytes(file if isinstance(file, bytes) else file.encode())
            arguments = (*arguments, name)
        return CliRunner().invoke(cli, arguments, catch_exceptions=False)

    return run
