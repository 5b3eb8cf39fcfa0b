"""Checks and runs the pipelines of a config."""
