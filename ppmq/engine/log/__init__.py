"""A topic's log, which stores each message once, and the cursors and history that hold it."""
