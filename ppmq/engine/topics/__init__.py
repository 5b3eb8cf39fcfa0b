"""Topics, which join a log to its queues, and the catalog of all that exist."""
