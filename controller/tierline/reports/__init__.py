"""Figures and their wording, which the command line, the exports and the dashboard share."""
