"""Each released revision's dump, upgraded to the newest."""

import subprocess
from contextlib import closing

import pytest

from tests.support.cluster import eventually, migrated_database
from tests.support.model_server import ModelServer
from tests.upgrade.declaration import DECLARED, bodies_of, declaration_of
from tests.upgrade.desk_project import desk_cluster, respond
from tests.upgrade.dumps import (
    REVISIONS,
    assert_same_figures,
    dump_of,
    load,
    postgres_tool,
    recorded_figures,
)
from tierline.db.database import Database
from tierline.db.migrate import migrate
from tierline_migrations import sql_files

assert REVISIONS


def upgraded(servers, dump):
    url = load(servers, dump)
    with closing(Database(url)) as database:
        migrate(database)
    return url


def reloaded(servers, url):
    """A dump rewords a view, so only dumped ones can be compared."""
    pg_dump = [postgres_tool("pg_dump"), "--schema-only", "-O", "-x", url]
    return load(servers, subprocess.check_output(pg_dump, text=True))


@pytest.fixture(scope="module")
def fresh_bodies(shared_servers):
    return bodies_of(reloaded(shared_servers, migrated_database(shared_servers)))


@pytest.mark.parametrize("revision", REVISIONS)
def test_no_figure_changes_with_the_date(shared_servers, monkeypatch, revision):
    clock = "CREATE FUNCTION public.later() RETURNS timestamptz STABLE RETURN now() + '3 years';"
    dump = dump_of(revision).replace("now()", "public.later()")
    script = sql_files.schema_script().replace("now()", "public.later()")
    monkeypatch.setattr(sql_files, "schema_script", lambda: script)
    assert_same_figures(upgraded(shared_servers, f"{clock}\n{dump}"), recorded_figures(revision))


@pytest.mark.parametrize("revision", REVISIONS)
def test_an_upgrade_keeps_every_figure_and_unfinished_task(
    shared_servers, fresh_bodies, tmp_path, revision
):
    url = upgraded(shared_servers, dump_of(revision))
    assert_same_figures(url, recorded_figures(revision))
    fix = f"{revision} was edited; add a revision, or before its release `record-schema --dump`"
    assert declaration_of(url).splitlines() == DECLARED.read_text().splitlines(), fix
    assert bodies_of(reloaded(shared_servers, url)) == fresh_bodies, fix

    with ModelServer(respond) as models:
        cluster = desk_cluster(shared_servers, tmp_path, models, runner={"lease": 2})
        cluster.database_url = cluster.env["TIERLINE_DATABASE_URL"] = url
        # So that no model worker is started, or waited for.
        cluster.config["tiers"].pop("learned")
        cluster.wait_until_healthy = lambda: None
        # As if the dump were old, however new it is.
        cluster.sql("UPDATE tierline.tasks SET lease_expires_at = now() WHERE state = 'running'")
        cluster.sql("UPDATE tierline.attempts SET deadline_at = now() WHERE state = 'open'")
        closed = "SELECT * FROM finance.chargeback JOIN finance.closed_periods USING (period)"
        closed_before = sorted(map(str, cluster.sql(closed)))
        with cluster:
            assert "dashboard are at" in eventually(lambda: cluster.log("api"))
            [question] = cluster.client.questions()
            cluster.client.approve(question["id"])
            ids = {}
            for key in ("waiting", "queued", "running"):
                ids[key] = str(cluster.value("SELECT id FROM tierline.tasks WHERE key = %s", key))
                assert cluster.client.task(ids[key]).result(90) == "It is on its way."
            assert not models.asked("Is it lost?")
            bases = [charge["basis"] for charge in cluster.charges(ids["running"])]
            assert bases.count("estimated") == 1
            assert not cluster.sql("SELECT FROM tierline.budget_accounts WHERE held_usd <> 0")
            assert sorted(map(str, cluster.sql(closed))) == closed_before
