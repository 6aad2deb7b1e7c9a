"""`tierline policy` and its commands."""
