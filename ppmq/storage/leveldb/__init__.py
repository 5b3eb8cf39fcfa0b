"""Implements the default store: LevelDB in DataPath, with a journal in front of it."""
