"""A start puts an edit into force, and never an older config."""

import os
import shutil
import time
from datetime import timedelta
from decimal import Decimal

import pytest
import yaml

from tierline.base.errors import ConfigError
from tierline.project.policies import current_version
from tierline.project.project import Project
from tierline.server.startup import publish, publish_if_first
from tierline_workers.runner.process import Runner


class Folders:
    """Generation N of a project has N in its policy's name, its cap, prices and retention."""

    def __init__(self, desk, database):
        self.desk, self.database = desk, database

    def write(self, name, number, *, hours_ago=0, model="some-model", **changes):
        folder = self.desk.folder / name
        folder.mkdir(exist_ok=True)
        price = {"input_usd_per_mtok": number, "output_usd_per_mtok": number}
        config = {
            "workflows": ["desk_flows"],
            "tiers": {"frontier": self.desk.tier("us", price=price, model=model)},
            "budgets": [{"per": "day", "usd": number}],
            "human_usd_per_hour": number,
            "retention": {"content": f"{number}d"},
            "residency": {"pii": ["us", f"region{number}"]},
            "webhooks": {f"hook{number}": {"url": "http://127.0.0.1:9/token", "secret_env": "S"}},
        } | changes
        (folder / "tierline.yaml").write_text(yaml.safe_dump(config))
        (folder / "policy.yaml").write_text(f"{{name: p{number}, rules: [{{route: frontier}}]}}")
        shutil.copy(self.desk.folder / "desk_flows.py", folder)
        for file in folder.iterdir() if hours_ago else []:
            os.utime(file, (time.time() - hours_ago * 3600,) * 2)
        return folder

    def start(self, name, number=None, **options):
        folder = self.write(name, number, **options) if number else self.desk.folder / name
        project = Project(folder)
        publish(self.database, project)
        return project.config

    def run(self, name, *arguments):
        return self.desk.run(*arguments, "--config", name)

    def in_force(self):
        """The generations that anything in force is from."""
        value = self.database.value
        return {
            int(current_version(self.database)[1]),
            int(value("SELECT caps #>> '{0,usd}' FROM tierline.settings")),
            int(value("SELECT input_usd_per_mtok FROM tierline.token_prices")),
            value("SELECT keep_content FROM tierline.settings") // timedelta(days=1),
            int(value("SELECT name FROM tierline.webhooks")[-1]),
        }


@pytest.fixture
def folders(desk, database, monkeypatch):
    monkeypatch.setenv("TIERLINE_CONFIG", "")
    return Folders(desk, database)


def price_of(config):
    return config.tiers["frontier"].price[0].input_usd_per_mtok


def test_an_old_folder_changes_nothing_and_runs_on_what_is_in_force(folders, caplog):
    folders.start("b", 1, hours_ago=2)
    folders.start("a", 1, hours_ago=2)
    folders.start("a", 2, hours_ago=1)
    folders.write("fresh_copy", 1)
    folders.write("never_started", 7, hours_ago=1.5)
    for name in ("b", "fresh_copy", "never_started", "never_started"):
        config = folders.start(name)
        assert folders.in_force() == {2}
        assert (price_of(config), config.human_charge(Decimal(60))[0]) == (2, 2)
        assert (config.residency, config.webhooks) == ({"pii": ["us", "region2"]}, {})
    assert "tierline config apply" in caplog.text
    assert "token" not in str(folders.database.rows("SELECT * FROM tierline.configs"))
    # A command that books costs follows them too.
    publish_if_first(folders.database, project := Project(folders.desk.folder / "b"))
    assert price_of(project.config) == 2


def test_an_edit_does_not_make_the_rest_of_an_old_folder_new(folders):
    folders.start("a", 1)
    folders.start("a", 2)
    folders.start("b", 1, budgets=[{"per": "day", "usd": 9}])
    assert folders.in_force() == {2}


def test_an_old_folder_at_the_deployed_path_expires_nothing_sooner(folders):
    folders.start("a", 1, hours_ago=2)
    folders.start("a", 2)
    folders.write("a", 1, hours_ago=2)
    folders.run("a", "retention", "run")
    assert folders.in_force() == {2}


def test_an_edit_comes_into_force_from_any_folder_and_so_does_its_undoing(folders):
    for name, number in [("a", 1), ("b", 2), ("b", 1), ("b", 3), ("a", 4)]:
        folders.start(name, number)
        assert folders.in_force() == {number}
    # A new container, with one value set back.
    folders.start("c", 4, budgets=[{"per": "day", "usd": 1}])
    assert folders.in_force() == {4, 1}


def test_config_apply_goes_back_on_purpose(folders):
    folders.start("old", 1, hours_ago=1)
    folders.start("new", 2)
    assert "Now in force" in folders.run("old", "config", "apply")
    for name in ("new", "old"):
        assert price_of(folders.start(name)) == 1
        assert folders.in_force() == {1}


def test_what_was_applied_with_no_restart_stands_too(folders):
    folders.start("b", 1, hours_ago=2)
    folders.start("a", 1, hours_ago=2)
    folders.write("a", 2)
    folders.run("a", "policy", "apply")
    folders.run("a", "budget", "apply")
    folders.write("never_started", 7, hours_ago=1)
    for name in ("b", "never_started"):
        folders.start(name)
        assert folders.in_force() == {1, 2}
        assert current_version(folders.database).startswith("p2@")
        assert folders.database.value("SELECT caps #>> '{0,usd}' FROM tierline.settings") == "2"
    folders.start("a", 1)
    assert folders.in_force() == {1}


def test_what_was_applied_from_another_copy_stands_too(folders):
    folders.start("a", 1, hours_ago=2)
    for number in (2, 3):
        folders.write("laptop", number)
        folders.run("laptop", "policy", "apply")
        folders.run("laptop", "budget", "apply")
    folders.start("fresh_copy", 2)
    assert folders.in_force() == {1, 3}


def test_an_old_model_is_charged_at_its_own_last_price(folders):
    folders.start("b", 1)
    folders.start("a", 2)
    folders.start("a", 3, model="newer")
    assert price_of(folders.start("b")) == 2


def test_an_old_runner_needs_every_tier_of_the_policy_in_force(folders):
    folders.start("b", 1)
    folder = folders.write("a", 2, tiers={"eu": folders.desk.tier("us")})
    (folder / "policy.yaml").write_text("{name: p2, rules: [{route: eu}]}")
    folders.start("a")
    with pytest.raises(ConfigError, match="names tier 'eu'"):
        Runner(Project(folders.desk.folder / "b"), folders.database, broker=None)


def test_an_old_folder_cannot_be_the_first_to_start_after_an_upgrade(folders):
    folders.start("a", 2)
    folders.database.rows("TRUNCATE tierline.configs, tierline.config_folders")
    with pytest.raises(ConfigError, match="older"):
        folders.start("b", 1, hours_ago=1)
    folders.start("a")
    assert folders.in_force() == {2}


def test_a_new_release_of_a_shipped_policy_replaces_only_its_old_self(desk, database):
    desk.configure(policy="default")
    desk.policy("default.yaml", {"route": "local"})
    desk.policy("mine.yaml", {"route": "frontier"})
    earlier = Project()
    vars(earlier)["policy_file"] = earlier.read_policy(desk.folder / "default.yaml")
    publish(database, earlier)
    desk.run("policy", "apply", "mine.yaml")
    publish(database, Project())
    assert current_version(database).startswith("mine@")
    desk.run("policy", "rollback")
    publish(database, Project())
    assert current_version(database) == Project().policy.version
