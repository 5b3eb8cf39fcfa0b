"""Finds out who a client is, and which rights it has."""
