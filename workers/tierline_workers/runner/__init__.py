"""A runner: claims tasks, runs their workflows, and shares the background work."""
