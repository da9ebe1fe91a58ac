"""Image input: fetches, decodes and normalizes a request's images for an engine."""
