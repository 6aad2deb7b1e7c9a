"""The files that finance brings and takes: outcomes, rates, bills and exports."""
