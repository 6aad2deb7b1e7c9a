"""The `openai` engine: any server that speaks OpenAI's chat protocol."""
