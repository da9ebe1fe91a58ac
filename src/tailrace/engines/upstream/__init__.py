"""The engine for a model on another server: it sends a rendered prompt, and streams raw text back."""
