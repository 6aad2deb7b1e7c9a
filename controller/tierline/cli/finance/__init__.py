"""Commands on the books: reports, outcomes, budgets, bills and plans."""
