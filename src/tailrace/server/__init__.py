"""The ASGI app and the HTTP server that runs it."""
