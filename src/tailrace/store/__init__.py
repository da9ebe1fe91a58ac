"""Stores responses and conversations in SQLite or PostgreSQL. `schema` has the design, and `client` the interface."""
