"""The engines that serve tiers: for each, its keys in the config and how to call it."""
