"""Tries a policy on a share of tasks, and rolls it back if it does worse."""
