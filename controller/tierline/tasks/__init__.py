"""A task's life in Postgres: submission, leases, the journal, signals and events."""
