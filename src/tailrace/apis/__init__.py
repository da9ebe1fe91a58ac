"""The HTTP APIs. Each has a request `reader` and a response `writer`, which `handlers` connects to the server.

The writers are public, so they and their imports depend only on the base install.
"""
