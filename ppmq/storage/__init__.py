"""Defines one ordered key-value interface, and implements it in memory, on LevelDB and on servers."""
