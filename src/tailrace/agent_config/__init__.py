"""Generates the configuration that connects each coding agent to a running server."""
