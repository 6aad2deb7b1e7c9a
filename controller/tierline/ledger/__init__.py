"""The books: charges, budgets, outcomes, hardware and closed months."""
