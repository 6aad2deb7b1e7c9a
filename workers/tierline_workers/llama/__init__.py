"""Runs a GGUF model in this process, on llama.cpp."""

# In the header of a converted embedding model: the length of the texts that it was trained on.
TRAINED_TOKENS_KEY = "tierline.trained_tokens"
