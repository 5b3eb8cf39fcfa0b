"""The blocking client runs the core with a socket and a thread."""
