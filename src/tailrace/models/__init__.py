"""Model loading: resolves a model name to its files, tokenizer and engine."""
