"""Runs frozen labelled sets through tiers or policies, and compares the runs."""
