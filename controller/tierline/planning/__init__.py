"""Gathers what `tierline plan` and its page need: inputs, stored traffic and the config."""
