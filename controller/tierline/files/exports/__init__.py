"""Reports and the ledger as CSV, xlsx and FOCUS."""
