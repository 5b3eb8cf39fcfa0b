"""Sockets, TLS, and the limits that all connections share, whichever protocol they carry."""
