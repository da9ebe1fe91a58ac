"""Inference engines: each takes a prompt and streams raw text, including special tokens."""
