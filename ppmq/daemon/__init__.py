"""This package is the running process: its event loop, listeners, connections and sender threads."""
