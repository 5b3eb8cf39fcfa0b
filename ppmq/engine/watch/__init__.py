"""Watchers, which follow topics live and hold nothing."""
