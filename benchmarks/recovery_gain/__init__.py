"""Measures what recovery gains with real models. docs/benchmarks.md has the method."""
