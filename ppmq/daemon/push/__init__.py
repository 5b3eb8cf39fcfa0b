"""Subscribers with a `Socket`, which the daemon dials and pushes messages to."""
