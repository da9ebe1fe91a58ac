"""Resolvers that build `ModelFiles` from a directory, the Hugging Face Hub, a GGUF file or an upstream."""
