"""`tierline eval`."""
