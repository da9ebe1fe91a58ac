"""Structured output: compiles a request's output constraints to a grammar in the model's dialect."""
