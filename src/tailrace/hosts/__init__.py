"""Integrations that run inside other programs. Only the host program imports each of these modules."""
