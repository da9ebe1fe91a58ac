"""Backends, which turn a request into a stream of events. The API layer depends only on the `Backend` protocol."""
