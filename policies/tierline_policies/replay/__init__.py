"""Runs a candidate policy over stored history, and searches for a cheaper one."""
