"""Renders a conversation to a prompt with the model's chat template."""
