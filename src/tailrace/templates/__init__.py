"""Chat templates: sandboxed rendering and capability detection. Jinja is imported on first use."""
