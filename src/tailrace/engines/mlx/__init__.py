"""Runs a model in this process, with mlx-lm."""
