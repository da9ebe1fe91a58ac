"""The backend that renders a prompt, runs an engine on it, and parses the raw output."""
