"""Turns payloads into the typed columns that a pipeline's `Schema` names."""
