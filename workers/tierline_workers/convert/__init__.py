"""Finds or downloads a model, and converts its weights to a GGUF file."""
