"""Checks a policy before it runs."""
