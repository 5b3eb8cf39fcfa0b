"""Serves the subscribers that have a `Socket`, which the daemon dials and pushes messages to."""
