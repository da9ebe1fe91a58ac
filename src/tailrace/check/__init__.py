"""Tests any compatible server for self-consistency, over HTTP. It shares no code with tailrace's own server."""
