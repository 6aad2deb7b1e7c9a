"""A model worker: serves one local tier's model, on cores of its own."""
