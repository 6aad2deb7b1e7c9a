"""A loaded config with its workflows, and the configs and policies that are in force."""
