"""The server's renderer and parser as a library for trainers, which need the exact prompt and completion tokens."""
