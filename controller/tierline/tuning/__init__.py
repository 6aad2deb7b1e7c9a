"""Loads stored tasks, so that a policy can be replayed or tuned on them."""
