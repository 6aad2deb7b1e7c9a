"""A Postgres login that can read the schema `finance`, and nothing else of Tierline's."""

import secrets

import psycopg
from psycopg import sql

from tierline.base.errors import ConfigError, Conflict
from tierline.db.database import Database

# A role's mark, so that a mistyped name never resets the password of somebody else's role.
_MARK = "Reads Tierline's finance relations in database {}"
_GRANTS = (
    "ALTER ROLE {role} SET default_transaction_read_only = on",
    "ALTER ROLE {role} SET search_path = finance",
    "GRANT CONNECT ON DATABASE {database} TO {role}",
    "GRANT USAGE ON SCHEMA finance TO {role}",
    "GRANT SELECT ON ALL TABLES IN SCHEMA finance TO {role}",
    "ALTER DEFAULT PRIVILEGES IN SCHEMA finance GRANT SELECT ON TABLES TO {role}",
)


def create_finance_role(database: Database, name: str, *, new_password: bool) -> str:
    """Returns the URL to sign in with, which is the only place where the password is kept."""
    database_name = database.value("SELECT current_database()")
    mark = _MARK.format(database_name)
    query = "SELECT shobj_description(oid, 'pg_authid') AS mark FROM pg_roles WHERE rolname = :name"
    existing = database.row(query, name=name)
    if existing and existing["mark"] != mark:
        raise Conflict(f"Postgres already has a role '{name}' for something else; use another name")
    if existing and not new_password:
        raise Conflict(f"role '{name}' is there already; give --new-password, or another name")
    password = secrets.token_urlsafe(24)
    statements = [
        f"{'ALTER' if existing else 'CREATE'} ROLE {{role}} LOGIN PASSWORD {{verifier}}",
        "COMMENT ON ROLE {role} IS {mark}",
        *_GRANTS,
    ]
    with database.session() as session:
        connection = session.connection
        # Hashed here, so that the server's log never sees it.
        verifier = connection.pgconn.encrypt_password(
            password.encode(), name.encode(), b"scram-sha-256"
        )
        script = sql.SQL("; ".join(statements)).format(
            role=sql.Identifier(name),
            database=sql.Identifier(database_name),
            verifier=verifier.decode(),
            mark=mark,
        )
        try:
            connection.execute(script)
        except psycopg.ProgrammingError as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(
                f"cannot make role '{name}' ({cause}); "
                "run this as a role with CREATEROLE, "
                "or grant it by hand as docs/finance/costs.md shows"
            ) from None
    url = database.engine.url.set(drivername="postgresql", username=name, password=password)
    return url.difference_update_query(["user", "password"]).render_as_string(hide_password=False)
