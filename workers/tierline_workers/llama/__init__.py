"""Runs a GGUF model in this process, on llama.cpp."""
