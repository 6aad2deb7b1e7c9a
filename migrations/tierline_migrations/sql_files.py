"""The package's SQL, which is kept in files where it can be read as SQL."""

from importlib.resources import files

_PACKAGE = files("tierline_migrations")
# A view, or a function in plain SQL, comes after what it uses.
SCHEMA_FILES = """
    db auth project traces tasks tasks_events tasks_admission tasks_journal tasks_waits
    ledger_accounts ledger ledger_outcomes ledger_sums ledger_doubts ledger_periods ledger_hardware
    reports_costs reports_latency reports_finance reports_finance_comments
    retention learning canary evals ingest metrics
""".split()  # noqa: SIM905


def read(name: str) -> str:
    return _PACKAGE.joinpath(name).read_text(encoding="utf-8")


def names_in(folder: str) -> list[str]:
    return sorted(file.name for file in _PACKAGE.joinpath(folder).iterdir() if file.is_file())


def schema_script() -> str:
    return "\n".join(read(f"schema/{name}.sql") for name in SCHEMA_FILES)


def run_sql(revision: str, *names: str) -> None:
    # Here, since every command reads this module to check the schema, and Alembic loads slowly.
    from alembic import op

    for name in names:
        # Through the driver, which takes many statements at once and leaves `%` and `:` alone.
        op.get_bind().connection.cursor().execute(read(f"sql/{revision}/{name}.sql"))
