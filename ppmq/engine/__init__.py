"""The engine. Its folders are layers, and docs/architecture.md has their map. `engine.py` is the way in."""
