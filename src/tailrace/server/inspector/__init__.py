"""The web page at `/` that shows how raw model output is parsed. Its routes are not a public API."""
