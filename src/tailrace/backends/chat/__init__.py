"""The backend for an upstream with only a Chat Completions route: it proxies requests and repairs responses."""
