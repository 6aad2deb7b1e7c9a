"""Connections to Postgres and Redis, transactions, and the schema's upgrade."""
