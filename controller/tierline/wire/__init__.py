"""Model APIs' formats: requests, answers and their usage. Nothing here does I/O."""
