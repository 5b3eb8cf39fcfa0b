"""Stores in a database server: PostgreSQL, MySQL or Redis."""
