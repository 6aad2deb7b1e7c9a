"""Reads users' table files, as people save them: CSV, xlsx and JSON Lines."""
