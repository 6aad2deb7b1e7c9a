"""Commands that set up, run and check Tierline."""
