"""`migrate` applies the files of schema/ again, and keeps what users have added."""

from contextlib import closing
from uuid import uuid4

import pytest

from tests.support.cluster import migrated_database, new_database
from tests.upgrade.declaration import VERSION
from tests.upgrade.dumps import dump_of, load
from tierline import ConfigError
from tierline.db.database import Database
from tierline.db.migrate import migrate
from tierline.db.revisions import own_version, require_current_schema
from tierline.ledger.finance_role import create_finance_role
from tierline_migrations import sql_files

USERS_OWN = """
    CREATE ROLE {role};
    GRANT USAGE ON SCHEMA finance, tierline TO {role};
    GRANT SELECT (tenant, cost_usd) ON finance.charges TO {role} WITH GRANT OPTION;
    GRANT SELECT ON tierline.open_waits TO {role};
    REVOKE EXECUTE ON FUNCTION tierline.erase_task FROM PUBLIC;
    ALTER DEFAULT PRIVILEGES IN SCHEMA finance GRANT SELECT ON TABLES TO {role};
    CREATE VIEW public.bills AS SELECT tenant, sum(cost_usd) FROM finance.charges GROUP BY 1;
    CREATE MATERIALIZED VIEW public.caps AS SELECT period, cap_usd FROM finance.budgets;
    CREATE VIEW finance.theirs AS SELECT task_id, cost_usd FROM finance.tasks;
    CREATE FUNCTION tierline.theirs() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
    CREATE TRIGGER theirs AFTER INSERT ON tierline.keys EXECUTE FUNCTION tierline.theirs()
"""
WHAT_USERS_HAVE = """
    SELECT oid::regclass::text AS name, relacl::text AS has FROM pg_class WHERE relacl IS NOT NULL
    UNION SELECT attname, attacl::text FROM pg_attribute WHERE attacl IS NOT NULL
    UNION SELECT proname, proacl::text FROM pg_proc WHERE proacl IS NOT NULL
    UNION SELECT 'default', defaclacl::text FROM pg_default_acl
    UNION SELECT tgname, tgenabled::text FROM pg_trigger WHERE tgname = 'theirs'
    UNION SELECT 'bills', b::text FROM public.bills b
    UNION SELECT 'caps', c::text FROM public.caps c
    UNION SELECT 'tasks', t::text FROM finance.theirs t ORDER BY 1, 2
"""
# Each uses the one before.
MORE = """
CREATE OR REPLACE FUNCTION tierline.extra_a(n integer) RETURNS integer RETURN n;
CREATE OR REPLACE VIEW finance.extra_b AS SELECT tierline.extra_a(1) AS n;
CREATE OR REPLACE FUNCTION tierline.extra_c() RETURNS finance.extra_b RETURN NULL::finance.extra_b;
CREATE OR REPLACE TRIGGER extra_d BEFORE DELETE ON tierline.keys
    EXECUTE FUNCTION tierline.refuse_change();
"""
EXTRAS = """
    SELECT count(*) FROM (SELECT proname FROM pg_proc UNION ALL SELECT relname FROM pg_class
                          UNION ALL SELECT tgname FROM pg_trigger) o (name) WHERE name ~ '^extra_'
"""


@pytest.fixture
def database(shared_servers):
    with closing(Database(migrated_database(shared_servers))) as database:
        yield database


def migrate_with_more(database):
    with pytest.MonkeyPatch.context() as patch:
        script = sql_files.schema_script() + MORE
        patch.setattr(sql_files, "schema_script", lambda: script)
        migrate(database)


def test_the_version_is_that_of_all_the_files():
    listed = {f"{name}.sql" for name in sql_files.SCHEMA_FILES}
    assert listed == set(sql_files.names_in("schema")) - {VERSION.name}
    assert VERSION.read_text().split()[1] == own_version().digest, "run scripts/record-schema"


def test_grants_and_users_views_outlast_an_upgrade_and_changed_files(shared_servers):
    with closing(Database(load(shared_servers, dump_of("0002")))) as database:
        finance, theirs = f"finance_{uuid4().hex}", f"theirs_{uuid4().hex}"
        create_finance_role(database, finance, new_password=False)
        database.rows(USERS_OWN.format(role=theirs))
        before = database.rows(WHAT_USERS_HAVE)
        migrate(database)
        assert database.rows(WHAT_USERS_HAVE) == before

        migrate_with_more(database)
        assert database.value(EXTRAS) == 4
        for role in (finance, theirs):
            assert database.value(
                f"SELECT has_table_privilege('{role}', 'finance.extra_b', 'SELECT')"
            )
        with pytest.raises(ConfigError, match="run `tierline migrate`"):
            require_current_schema(database)

        migrate(database)
        require_current_schema(database)
        assert database.value(EXTRAS) == 0
        assert database.rows(WHAT_USERS_HAVE) == before


def test_a_correction_is_made_once_with_the_new_functions(shared_servers):
    with closing(Database(load(shared_servers, dump_of("0001")))) as database:
        database.rows("UPDATE tierline.settings SET timezone = 'CET'")
        migrate(database)
        assert database.call("timezone") == "Europe/Brussels"
        database.rows("UPDATE tierline.settings SET timezone = 'CET'")
        migrate_with_more(database)
        assert database.call("timezone") == "CET"


def test_an_older_release_does_not_put_its_own_files_back(database):
    migrate_with_more(database)
    database.rows("UPDATE tierline.schema_version SET number = number + 1")
    for start in (migrate, require_current_schema):
        with pytest.raises(ConfigError, match=r"version \d+\) is newer than this release's"):
            start(database)
    assert database.value(EXTRAS) == 4


def test_nothing_is_dropped_from_under_a_users_view(database):
    migrate_with_more(database)
    database.rows("CREATE VIEW theirs AS SELECT tierline.extra_a(2)")
    with pytest.raises(ConfigError, match=r"view theirs depends on function .*extra_a"):
        migrate(database)
    assert database.value(EXTRAS) == 4


def test_a_first_migration_replaces_nobodys_view(shared_servers):
    with closing(Database(new_database(shared_servers))) as database:
        database.rows(
            "CREATE SCHEMA finance CREATE VIEW exchange_rates AS SELECT current_date AS month"
        )
        with pytest.raises(ConfigError, match="already exists"):
            migrate(database)
