"""Keys, their rights, and the log of who changed what."""
