"""The dashboard: pages rendered on the server, from the queries that the command line uses."""
