"""The process that serves the API and the dashboard, and what a process does at its start."""
