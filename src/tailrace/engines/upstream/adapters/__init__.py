"""Server-specific request and response handling, one module per type of upstream."""
