"""Implements stores in a database server: PostgreSQL, MySQL or Redis."""
