"""Expiry and erasure of tasks' text."""
