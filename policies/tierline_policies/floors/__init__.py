"""The statistics of quality floors: evidence, trials, certificates and drift."""
