"""This package defines the typed settings, and reads them from YAML."""
