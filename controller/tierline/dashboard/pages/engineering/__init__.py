"""The engineering pages."""
