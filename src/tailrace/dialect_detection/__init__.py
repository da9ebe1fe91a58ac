"""Dialect detection: determines from a chat template, or from sample output, which dialect a model generates."""
