"""The statistics that compare a canary with its baseline."""
