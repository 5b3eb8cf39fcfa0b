"""The topics and tables that a pipeline can write, each of which takes a batch exactly once."""
