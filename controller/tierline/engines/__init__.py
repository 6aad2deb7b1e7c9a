"""One Engine for each kind of tier."""
